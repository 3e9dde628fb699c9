for (const box of document.querySelectorAll("input[data-table]")) {
  box.onchange = () => document.getElementById(box.dataset.table).classList.toggle("only-bad", box.checked);
}
