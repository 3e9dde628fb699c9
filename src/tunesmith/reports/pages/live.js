// A run that was killed cannot say so itself.
const stale = document.getElementById("stale");
if (stale) stale.hidden = Date.now() / 1000 - stale.dataset.written < 120;
