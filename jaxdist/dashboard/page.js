const figures = JSON.parse(document.getElementById("figures").textContent);
const style = getComputedStyle(document.body);
const grid = style.getPropertyValue("--line");
const axis = { gridcolor: grid, zerolinecolor: grid, automargin: true, exponentformat: "SI" };
for (const element of document.querySelectorAll(".chart")) {
  const { data, layout } = figures[element.dataset.figure];
  Plotly.newPlot(
    element,
    data,
    {
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
      margin: { l: 10, r: 10, t: 10, b: 10 },
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      font: { family: style.fontFamily, size: 11, color: style.getPropertyValue("--soft") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
    },
    { responsive: true, displayModeBar: false },
  );
}
