"use strict";

const MEASURES = { steps: "step", samples: "samples seen", flops: "training FLOPs", seconds: "training time (s)" };
const SYMBOLS = { crosses: "x-thin-open", stars: "star", bars: "line-ew-open" };
const GLYPHS = { dots: "●", crosses: "×", stars: "★", bars: "┼", dashes: "╍", "joined dashes": "╍" };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Plotly reads some HTML in its labels.
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function sortBy(head) {
  const ascending = head.getAttribute("aria-sort") !== "ascending";
  for (const other of head.parentElement.children) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const body = head.closest("table").tBodies[0];
  const collator = new Intl.Collator("en", { numeric: true });
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[head.cellIndex];
    return { row, number: Number(cell.dataset.value), text: cell.textContent.trim() };
  });
  const order = (a, b) =>
    isNaN(a.number) - isNaN(b.number) || a.number - b.number || collator.compare(a.text, b.text);
  rows.sort((a, b) => !a.text - !b.text || (ascending ? order(a, b) : order(b, a)));
  body.append(...rows.map(({ row }) => row));
}

function save({ file, text }) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: file }).click();
}

function inMeasure(steps, clock, measure) {
  if (measure === "steps") return steps;
  if (!clock[measure]) return [];
  if (measure !== "seconds") return steps.map((step) => step * clock[measure]);
  const [known, seconds] = clock.seconds;
  let n = 1;
  return steps.map((step) => {
    while (n < known.length - 1 && known[n] < step) n++;
    const share = (step - known[n - 1]) / (known[n] - known[n - 1] || 1);
    return seconds[n - 1] + share * (seconds[n] - seconds[n - 1]);
  });
}

function traces(series, x) {
  const { y, colour, mark, interval } = series;
  const lineOnly = ["line", "faint", "dashes"].includes(mark);
  const main = {
    x,
    y,
    name: plain(series.label),
    mode: lineOnly ? "lines" : mark.startsWith("joined") ? "lines+markers" : "markers",
    line: { color: colour, width: mark === "faint" ? 1 : 1.7, dash: mark.endsWith("dashes") ? "dash" : "solid" },
    marker: { color: colour, symbol: SYMBOLS[mark] ?? "circle", size: mark in SYMBOLS ? 11 : 6 },
    hovertemplate: "%{fullData.name}<br>%{y:.4g}<extra></extra>",
  };
  if (!interval) return [main];
  const [low, high] = interval;
  if (!lineOnly) {
    const reach = (ends) => ends.map((end, n) => (end === null ? 0 : end - y[n]));
    const arrayminus = reach(low).map((length) => -length);
    return [{ ...main, error_y: { array: reach(high), arrayminus, color: colour, thickness: 1, width: 0 } }];
  }
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${colour}26` }, main];
}

function axis(label, logarithmic, values, exponentformat) {
  const positive = values.filter((value) => value > 0);
  const ratio = positive.reduce((a, b) => Math.max(a, b), 0) / positive.reduce((a, b) => Math.min(a, b), Infinity);
  return {
    title: { text: plain(label), standoff: 6 },
    type: logarithmic ? "log" : "linear",
    ...(logarithmic && ratio > 4 && { dtick: ratio > 100 ? 1 : "D2", minorloglabels: "complete" }),
    exponentformat,
    automargin: true,
    gridcolor: "#edf0f2",
    linecolor: "#aab3ba",
    zeroline: false,
  };
}

class Figure {
  constructor(root) {
    const { title, panels, clocks } = JSON.parse(root.querySelector("script").textContent);
    Object.assign(this, { root, title, panels, clocks: new Map(clocks), measure: "steps" });
    const all = panels.flatMap((panel) => panel.series);
    this.hidden = new Set(all.filter((series) => !series.shown).map((series) => series.label));
    this.addLegend(all);
    if (this.clocks.size) this.addMeasures();
  }

  addLegend(all) {
    const buttons = new Map();
    const show = (labels, shown) => {
      for (const label of labels) {
        shown ? this.hidden.delete(label) : this.hidden.add(label);
        buttons.get(label).ariaPressed = shown;
      }
      this.draw();
    };
    for (const { label, colour, mark, shown, in_legend } of all) {
      if (!label || !in_legend || mark === "faint" || buttons.has(label)) continue;
      const swatch = element("i", { style: `color: ${colour}`, ariaHidden: true }, GLYPHS[mark] ?? "━");
      const onclick = () => show([label], this.hidden.has(label));
      buttons.set(label, element("button", { ariaPressed: shown, hidden: !shown, onclick }, swatch, label));
    }
    const tool = (text, onclick) => element("button", { className: "all", onclick }, text);
    const legend = element("div", { className: "legend" }, ...buttons.values());
    if (this.hidden.size) {
      const unfold = ({ target }) => {
        target.remove();
        legend.classList.add("long");
        for (const button of buttons.values()) button.hidden = false;
        legend.prepend(tool("All", () => show(buttons.keys(), true)), tool("None", () => show(buttons.keys(), false)));
      };
      legend.append(tool(`${this.hidden.size} more…`, unfold));
    }
    this.root.querySelector(".panels").before(legend);
  }

  addMeasures() {
    const options = Object.entries(MEASURES)
      .filter(([key]) => key === "steps" || [...this.clocks.values()].some((clock) => clock[key]))
      .map(([value, label]) => element("option", { value }, label));
    const onchange = (event) => {
      this.measure = event.target.value;
      this.draw();
    };
    const choice = element("label", {}, "Against ", element("select", { onchange }, ...options));
    this.root.querySelector(".title").append(choice);
  }

  draw() {
    this.root.querySelectorAll(".panel").forEach((place, n) => this.drawPanel(place, this.panels[n]));
  }

  drawPanel(place, panel) {
    const data = panel.series
      .filter((series) => !this.hidden.has(series.label))
      .flatMap((series) => traces(series, inMeasure(series.x, this.clocks.get(series.label), this.measure)));
    const xLabel = this.clocks.size ? MEASURES[this.measure] : panel.x_label;
    const powers = xLabel.includes("FLOPs") ? "power" : "B";
    const xaxis = axis(xLabel, panel.log_x || this.measure === "flops", data.flatMap((t) => t.x), powers);
    const yaxis = axis(panel.y_label, panel.log_y, panel.y_range ?? data.flatMap((t) => t.y), "none");
    if (panel.from_zero) yaxis.rangemode = "tozero";
    if (panel.y_range) yaxis.range = panel.log_y ? panel.y_range.map(Math.log10) : panel.y_range;
    if (panel.categories.length) {
      const many = panel.categories.length > 6;
      Object.assign(xaxis, {
        tickvals: [...panel.categories.keys()],
        ticktext: panel.categories.map(plain),
        range: [-0.5, panel.categories.length - 0.5],
        ...(many && { tickangle: -90, tickfont: { size: 10 } }),
      });
    }
    const layout = {
      xaxis,
      yaxis,
      title: { text: plain(panel.title), font: { size: 13 }, x: 0, xref: "paper" },
      margin: { l: 52, r: 12, t: panel.title ? 30 : 18, b: 40 },
      font: { family: getComputedStyle(place).fontFamily, size: 12, color: "#39434c" },
      showlegend: false,
      hovermode: "closest",
      // On a phone, a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    };
    const config = { responsive: true, displaylogo: false, modeBarButtons: [["resetScale2d"]] };
    Plotly.react(place, data, layout, config);
  }
}

function setUpLoop(root) {
  const player = root.querySelector(".player");
  const [button, slider, output] = player.children;
  const times = JSON.parse(player.dataset.times);
  const show = () => {
    root.querySelectorAll(".strip").forEach((strip, n) => (strip.hidden = n !== slider.valueAsNumber));
    output.textContent = times[slider.value];
  };
  const advance = () => {
    slider.value = (slider.valueAsNumber + 1) % times.length;
    show();
  };
  let timer = null;
  slider.oninput = show;
  button.onclick = () => {
    timer = timer ? clearInterval(timer) : setInterval(advance, 600);
    button.textContent = timer ? "Pause" : "Play";
  };
  show();
}

for (const button of document.querySelectorAll("th button")) button.onclick = () => sortBy(button.parentElement);
for (const button of document.querySelectorAll(".save")) button.onclick = () => save(button.dataset);
for (const table of document.querySelectorAll(".table")) {
  table.querySelector(".more")?.addEventListener("click", () => table.classList.remove("short"));
  const scroll = table.querySelector(".scroll");
  const hint = () => (table.querySelector(".wide").hidden = scroll.scrollWidth <= scroll.clientWidth + 1);
  new ResizeObserver(() => requestAnimationFrame(hint)).observe(scroll);
}
document.querySelectorAll(".loop").forEach(setUpLoop);

// Plots are drawn as the reader nears them, so that a long report opens at once.
const waiting = new Map([...document.querySelectorAll(".plot")].map((root) => [root, new Figure(root)]));
const drawOnce = (root) => {
  waiting.get(root)?.draw();
  waiting.delete(root);
};
const nearing = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && drawOnce(entry.target)),
  { rootMargin: "600px" },
);
for (const root of waiting.keys()) nearing.observe(root);
addEventListener("beforeprint", () => [...waiting.keys()].forEach(drawOnce));
