// Draws the charts of page.html one at a time, so that the page stays responsive, and sorts its table of runs.
(() => {
  const charts = JSON.parse(document.getElementById("chart-data").textContent);
  const shade = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const options = { responsive: true, displayModeBar: false }; // one of the bar's buttons uploads the chart

  function draw(element) {
    const chart = charts[element.dataset.section][element.dataset.number];
    const axis = { gridcolor: shade("--line"), zeroline: false, automargin: true, exponentformat: "e" };
    const named = chart.traces.filter((trace) => trace.showlegend !== false);
    const layout = {
      font: { family: "system-ui, sans-serif", size: 11, color: shade("--soft") },
      paper_bgcolor: shade("--card"),
      plot_bgcolor: shade("--card"),
      margin: { l: 40, r: 8, t: 8, b: 24 },
      showlegend: named.length > 1 || named[0].name !== "training",
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      hovermode: "closest",
      hoverlabel: { namelength: -1 },
      xaxis: { ...axis, exponentformat: "SI", minexponent: 4 },
      yaxis: { ...axis, minexponent: 4 },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    if (chart.kind === "bars") {
      element.style.height = `${90 + 30 * chart.traces[0].y.length}px`;
      layout.barmode = "stack";
      layout.xaxis = { ...axis, tickformat: ".0%", range: [0, 1] };
      layout.yaxis = { ...axis, type: "category", autorange: "reversed", ticklabelstandoff: 6 };
    }
    element.parentElement.querySelector("input")?.addEventListener("change", (event) => {
      Plotly.relayout(element, { "yaxis.type": event.target.checked ? "log" : "linear", "yaxis.autorange": true });
    });
    return Plotly.newPlot(element, chart.traces, layout, options);
  }

  async function drawAll(elements) {
    document.body.ariaBusy = "true";
    for (const element of elements) {
      await draw(element);
      await new Promise((resolve) => setTimeout(resolve));
    }
    document.body.ariaBusy = "false";
  }

  // Sorts the runs by a column, in the other direction on a second click. Empty cells stay last.
  function sortBy(header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    const [, ...rows] = header.closest("table").rows;
    const compare = (a, b) =>
      !a.textContent - !b.textContent ||
      sign * (a.dataset.number - b.dataset.number || a.textContent.localeCompare(b.textContent, "en", { numeric: true }));
    rows.sort((a, b) => compare(a.cells[header.cellIndex], b.cells[header.cellIndex]));
    header.closest("tbody").append(...rows);
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
  }

  for (const header of document.querySelectorAll("#runs th")) header.addEventListener("click", () => sortBy(header));
  const more = document.getElementById("more");
  more?.addEventListener("toggle", () => drawAll(more.querySelectorAll(".plot")), { once: true });
  drawAll([...document.querySelectorAll(".plot")].filter((element) => !more?.contains(element)));
})();
