import sys
from unittest.mock import Mock

import pytest
import torch

from tunesmith.ops.quantized import Nf4


def test_nf4_rounds_as_on_the_cpu_and_fetches_no_code(accelerator, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", hub := Mock(get_kernel=Mock(side_effect=OSError)))
    if backend := sys.modules.get("bitsandbytes.backends.mps.ops"):  # as at its first use
        monkeypatch.setattr(backend, "_kernel_load_failed", False)
    weight = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    there = Nf4.of(weight.to(accelerator)).dense()
    torch.testing.assert_close(there.cpu(), Nf4.of(weight).dense())
    assert not hub.get_kernel.called
    assert sys.modules["kernels"] is hub


@pytest.mark.parametrize("shape", [(64, 128), (64, 96), (48, 32), (7, 10), (3, 5)])
def test_rounding_is_that_of_nf4_whatever_the_width(shape):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles its fallback, slowly
        assert (Nf4.of(weight).dense() - weight).norm() < 0.12 * weight.norm()
