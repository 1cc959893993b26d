// The page apart from its charts: folds, the filter of the checks, and printing.

if (matchMedia("screen and (max-width: 640px)").matches) {
  // On a phone, every headline fits on the first screen, and a tap shows the rest.
  for (const card of document.querySelectorAll(".answers details")) card.open = false;
}

// A table with several columns of prose is too wide for a phone. There, each cell has a line with its heading.
for (const table of document.querySelectorAll("table:has(td.prose ~ td.prose)")) {
  const headings = [...table.rows[0].cells].map((cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex];
  table.classList.add("stacked");
}

function filterChecks() {
  const words = document.querySelector("#find-check").value.toLowerCase().split(/\s+/).filter(Boolean);
  const onlyWanting = document.querySelector("#only-wanting")?.checked;
  const filtering = onlyWanting || words.length > 0;
  const rows = [...document.querySelectorAll(".findings tbody tr")];
  for (const row of rows) {
    const texts = [row.closest("[data-check]").dataset.check, ...[...row.cells].map((cell) => cell.textContent)];
    const text = texts.join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word)) || (onlyWanting && !row.matches(".wanting"));
  }
  for (const fold of document.querySelectorAll(".checks details")) {
    fold.hidden = !fold.querySelector("tbody tr:not([hidden])");
    fold.open = filtering || Boolean(fold.querySelector(".wanting"));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.querySelector("#checks-found").value = filtering ? `${shown} of ${rows.length} checks` : "";
}

for (const input of document.querySelectorAll("#find-check, #only-wanting")) {
  input.addEventListener("input", filterChecks);
}

// Paper cannot be unfolded, so everything is opened for it but the charts' numbers.
let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = [...document.querySelectorAll("details:not([open], .numbers)")];
  for (const fold of openedForPrint) fold.open = true;
});
addEventListener("afterprint", () => {
  for (const fold of openedForPrint) fold.open = false;
});
