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
