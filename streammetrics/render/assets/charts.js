// Draws the chart specifications of specs.py in the stylesheet's colours, and sorts tables.
// It uses no eval and no inline styles, so it runs under a strict Content-Security-Policy.
"use strict";

const streammetrics = (() => {
  const drawn = new WeakMap(); // each chart's specification, for when the theme changes
  const CONFIG = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
  };

  function theme() {
    const style = getComputedStyle(document.body);
    const read = (name) => style.getPropertyValue(`--${name}`).trim();
    return { read, series: read("series").split(/\s+/), font: style.fontFamily };
  }

  function painted(trace, { read, series }, width) {
    if (trace.type === "heatmap") {
      return { ...trace, colorscale: [[0, read("heat-low")], [1, read("heat-high")]] };
    }
    if (trace.mode === "text") {
      const { names, across } = trace.meta; // it must fit a matrix's cells
      const size = Math.max(5, Math.min(14, (width - 50 - 7 * names) / (0.6 * across)));
      return { ...trace, textfont: { size, color: trace.meta.onDark ? "#fff" : read("ink") } };
    }
    const { colour } = trace.meta;
    const color = colour === null ? read("guide") : series[colour % series.length];
    return {
      ...trace,
      line: { ...trace.line, color },
      marker: { ...trace.marker, color },
      fillcolor: `${color}2e`,
    };
  }

  function template({ read, font }) {
    const axis = {
      gridcolor: read("grid"),
      linecolor: read("grid"),
      zeroline: false,
      automargin: true,
      ticklabelstandoff: 3,
      title: { standoff: 8, font: { size: 12 } },
    };
    return {
      layout: {
        font: { family: font, size: 12, color: read("quiet") },
        paper_bgcolor: read("card"),
        plot_bgcolor: read("card"),
        margin: { l: 8, r: 12, t: 22, b: 8 },
        xaxis: axis,
        yaxis: axis,
        legend: { font: { color: read("ink") } },
        hoverlabel: { bgcolor: read("card"), bordercolor: read("guide"), font: { color: read("ink") } },
        modebar: { bgcolor: read("card"), color: read("guide"), activecolor: read("ink") },
      },
    };
  }

  // Draws a chart, or updates it in place and keeps the reader's zoom.
  function draw(element, spec) {
    drawn.set(element, spec);
    const colours = theme();
    const layout = { ...structuredClone(spec.layout), template: template(colours), uirevision: spec.key };
    const data = spec.data.map((trace) => painted(trace, colours, element.clientWidth));
    return Plotly.react(element, data, layout, { ...CONFIG, ...spec.config });
  }

  function sortBy(heading) {
    const body = heading.closest("table").tBodies[0];
    const isName = heading.classList.contains("sm-name");
    const before = heading.getAttribute("aria-sort");
    const rising = before ? before === "descending" : isName;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const collator = new Intl.Collator(undefined, { numeric: true });
    const keyed = [...body.rows].map((row) => {
      const text = row.cells[heading.cellIndex].textContent;
      return { row, key: isName ? text : parseFloat(text.replaceAll(",", "")) };
    });
    const sign = rising ? 1 : -1;
    keyed.sort(({ key: a }, { key: b }) => {
      if (isName) return sign * collator.compare(a, b);
      return isNaN(a) - isNaN(b) || sign * (a - b); // undefined metrics go last either way
    });
    body.replaceChildren();
    for (const { row } of keyed) body.append(row);
  }

  function filter(box) {
    const wanted = box.value.toLowerCase();
    for (const row of box.parentElement.querySelector("tbody").rows) {
      const names = [...row.querySelectorAll(".sm-name")];
      row.hidden = !names.some((cell) => cell.textContent.toLowerCase().includes(wanted));
    }
  }

  document.addEventListener("click", ({ target }) => {
    if (target.matches(".sm-report th > button")) sortBy(target.parentElement);
  });
  document.addEventListener("input", ({ target }) => {
    if (target.matches(".sm-filter")) filter(target);
  });
  // Plotly would take a swipe for a drag. Kept from it, a swipe scrolls, and a tap is a hover.
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    const keep = (event) => event.target.closest?.(".sm-chart") && event.stopPropagation();
    document.addEventListener(type, keep, { capture: true, passive: true });
  }
  function redraw() {
    for (const element of document.querySelectorAll(".sm-chart")) {
      if (!drawn.has(element)) continue;
      draw(element, drawn.get(element));
      Plotly.relayout(element, { autosize: true }); // at once, whereas its resizing waits
    }
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  for (const type of ["beforeprint", "afterprint"]) {
    addEventListener(type, () => {
      document.documentElement.classList.toggle("sm-print", type === "beforeprint");
      redraw();
    });
  }

  const embedded = document.getElementById("sm-charts");
  const specs = embedded ? JSON.parse(embedded.textContent) : [];
  const ready = Promise.all(specs.map((spec) => draw(document.getElementById(`chart-${spec.key}`), spec)));
  return { draw, ready };
})();
