for (const chart of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(chart.textContent);
  Plotly.newPlot(chart, data, layout, { responsive: true, displayModeBar: false });
  makeScalable(chart);
  chart.on("plotly_afterplot", () => makeScalable(chart));
}

// plotly gives its drawings a size in pixels. With a view box, the style for print can scale them.
function makeScalable(chart) {
  for (const drawing of chart.querySelectorAll(".main-svg")) {
    const [width, height] = [drawing.getAttribute("width"), drawing.getAttribute("height")];
    drawing.setAttribute("viewBox", `0 0 ${width} ${height}`);
    chart.style.setProperty("--proportions", `${width} / ${height}`);
  }
}

function sortBy(heading, descending) {
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const body = heading.closest("table").tBodies[0];
  const cell = (row) => row.cells[heading.cellIndex];
  const hasNumbers = [...body.rows].some((row) => "value" in cell(row).dataset);
  const compare = hasNumbers
    ? (a, b) => (a.dataset.value ?? 0) - (b.dataset.value ?? 0)
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  body.append(...[...body.rows].sort((a, b) => compare(cell(a), cell(b)) * (descending ? -1 : 1)));
}

for (const heading of document.querySelectorAll("th")) {
  heading.tabIndex = 0;
  heading.onkeydown = (event) => event.key === "Enter" && heading.click();
  heading.onclick = () => sortBy(heading, heading.getAttribute("aria-sort") !== "descending");
}

for (const section of document.querySelectorAll(".modules")) {
  const [search, layersOnly] = section.querySelectorAll("input");
  const table = section.querySelector("table");
  const rows = [...table.tBodies[0].rows];
  const filter = () => {
    const wanted = search.value.trim().toLowerCase();
    for (const row of rows) {
      const matches = row.cells[0].textContent.toLowerCase().includes(wanted);
      row.hidden = !matches || (layersOnly.checked && !row.classList.contains("layer"));
    }
    const shown = rows.filter((row) => !row.hidden).length;
    section.querySelector("output").value = `${shown} of ${rows.length} rows`;
    table.parentNode.scrollTop = 0;
  };
  search.oninput = filter;
  layersOnly.onchange = () => {
    if (layersOnly.checked) {
      sortBy(table.tHead.rows[0].cells[1], true);
    } else {
      table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      table.tBodies[0].append(...rows);
    }
    filter();
  };
  filter();
}
