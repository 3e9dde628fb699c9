import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.ops.test_recurrence import branches, pack_of
from tunesmith.ops.convolution import Windows, convolve, convolve_windows


@given(branches, st.integers(2, 5), st.booleans())
def test_a_pack_with_its_seams_mended_is_convolved_as_each_sequence_is(branches, width, has_silu):
    torch.manual_seed(0)
    pack, weight, bias = pack_of(branches), torch.randn(3, width), torch.randn(3)
    x, how = torch.randn(len(pack.ids), 3), (weight, bias, has_silu)
    seams = Windows.at_seams(pack, width)
    found = convolve(x, *how).index_copy(0, seams.tokens, convolve_windows(seams.of(x), *how))
    lasts = convolve_windows(Windows.at_ends(pack, width).of(x), *how)
    for rows, last in zip(pack.lineage.split(pack.lengths), lasts, strict=True):
        expected = F.conv1d(F.pad(x[rows].T, (width - 1, 0)), weight[:, None], bias, groups=3).T
        expected = F.silu(expected) if has_silu else expected
        torch.testing.assert_close(found[rows], expected)
        torch.testing.assert_close(last, expected[-1])
