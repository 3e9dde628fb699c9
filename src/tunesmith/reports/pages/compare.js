document.getElementById("find")?.addEventListener("input", ({ target }) => {
  for (const row of document.querySelectorAll("#rows tbody tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(target.value.toLowerCase());
  }
});
