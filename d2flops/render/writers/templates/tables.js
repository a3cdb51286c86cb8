// Each table and its controls are drawn from one state, so that they cannot disagree. The states
// are kept in the browser's history, from which Back restores them.
const states = history.state ?? [];

document.querySelectorAll(".sortable table").forEach((table, number) => {
  const section = table.closest("section");
  const [search, layersOnly] = section.querySelectorAll("input");
  const headings = [...table.tHead.rows[0].cells];
  const rows = [...table.tBodies[0].rows];
  const state = (states[number] ??= { wanted: "", layersOnly: false, column: -1, order: "" });

  function draw() {
    headings.forEach((heading, column) => {
      heading.setAttribute("aria-sort", (column === state.column && state.order) || "none");
    });
    const isSorted = state.order && headings[state.column];
    table.tBodies[0].append(...(isSorted ? sorted(rows, state.column, state.order) : rows));
    if (!search) return;
    if (search.value !== state.wanted) search.value = state.wanted;
    if (layersOnly) layersOnly.checked = state.layersOnly;
    const wanted = state.wanted.trim().toLowerCase();
    for (const row of rows) {
      const matches = row.cells[0].textContent.toLowerCase().includes(wanted);
      row.hidden = !matches || (Boolean(layersOnly?.checked) && !row.classList.contains("layer"));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    section.querySelector("output").value = `${shown} of ${rows.length} rows`;
  }

  function change(changes) {
    Object.assign(state, changes);
    draw();
    table.parentNode.scrollTop = 0;
    history.replaceState(states, "");
  }

  headings.forEach((heading, column) => {
    heading.tabIndex = 0;
    heading.onkeydown = (event) => event.key === "Enter" && heading.click();
    heading.onclick = () => {
      const next = { none: "descending", descending: "ascending", ascending: "" };
      change({ column, order: next[heading.getAttribute("aria-sort")] });
    };
  });
  if (search) search.oninput = () => change({ wanted: search.value });
  if (layersOnly) {
    layersOnly.onchange = () => {
      const order = layersOnly.checked ? "descending" : "";
      change({ layersOnly: layersOnly.checked, column: 1, order });
    };
  }
  draw();
});

// In a column of figures, the rows that have none come last in either order.
function sorted(rows, column, order) {
  const cell = (row) => row.cells[column];
  const hasFigure = (row) => "value" in cell(row).dataset;
  const sign = order === "descending" ? -1 : 1;
  const byFigure = (a, b) => sign * (cell(a).dataset.value - cell(b).dataset.value);
  const byText = (a, b) =>
    sign * cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
  const others = rows.filter((row) => !hasFigure(row));
  return [...rows.filter(hasFigure).sort(byFigure), ...others.sort(byText)];
}
