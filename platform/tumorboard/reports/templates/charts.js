// Builds DOM elements, tables and SVG charts. Strings become text nodes, and are never parsed as HTML.
"use strict";
const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555"];
const SVG_TAGS = new Set(["svg", "line", "circle", "polyline", "text", "title"]);

function getColor(index) {
  return COLORS[index % COLORS.length];
}

// Creates an HTML or SVG element. Attributes named on* are event handlers, and false ones are omitted.
function createElement(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false) element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

// Replaces the children of `element`. Nested arrays are flattened, and falsy values other than 0 are skipped.
function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Creates a horizontally scrolling table. A cell that is already a <td> element is used as it is.
function createTable(headings, rows, className = "") {
  const createRow = (cells, cellTag) =>
    createElement("tr", {}, cells.map((cell) => (cell?.tagName === "TD" ? cell : createElement(cellTag, {}, cell))));
  const head = createElement("thead", {}, createRow(headings, "th"));
  const body = createElement("tbody", {}, rows.map((cells) => createRow(cells, "td")));
  return createElement("div", { class: "scroll" }, createElement("table", { class: className }, head, body));
}

function createFigure(title, note, ...content) {
  const caption = createElement("figcaption", {}, title);
  return createElement("figure", {}, caption, content, note && createElement("p", {}, note));
}

// Creates one horizontal bar for each [label, value] of `entries`, scaled to the largest value.
function createBarChart(entries, formatValue) {
  const maxValue = Math.max(...entries.map(([, value]) => value), 1e-9);
  const bars = entries.map(([label, value]) => [
    createElement("span", {}, label),
    createElement("i", { style: `width: ${(100 * Math.max(value, 0)) / maxValue}%` }),
    createElement("span", {}, formatValue(value)),
  ]);
  return createElement("div", { class: "bars" }, bars);
}

// Returns round ticks that cover `values`, and a function from a value to its position from 0 to 1.
// `fixedRange` is [min, max] or [min], and overrides the range of `values`.
function computeAxis(values, fixedRange) {
  const min = fixedRange?.[0] ?? values.reduce((a, b) => Math.min(a, b));
  const max = Math.max(fixedRange?.[1] ?? values.reduce((a, b) => Math.max(a, b)), min + 1e-3);
  const magnitude = 10 ** Math.floor(Math.log10((max - min) / 5));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= (max - min) / 5.001);
  const firstTick = Math.floor(min / step + 1e-9);
  const lastTick = Math.ceil(max / step - 1e-9);
  const ticks = Array.from({ length: lastTick - firstTick + 1 }, (_, index) =>
    Number(((firstTick + index) * step).toPrecision(8)));
  return { ticks, toFraction: (value) => (value / step - firstTick) / (lastTick - firstTick) };
}

// Creates a line or scatter chart and its legend. Without `xLabel`, no axes are drawn.
// Each series has `points` as [x, y, tooltip] and a `color`. Optional: `name`, `radius`, `isLine`, `isDashed`, `isHollow`.
function createChart(seriesList, { xLabel = "", yLabel = "", xRange, yRange }) {
  const allPoints = seriesList.flatMap((series) => series.points);
  if (!allPoints.length) return createElement("p", {}, "Not recorded for these rows.");
  const xAxis = computeAxis(allPoints.map(([x]) => x), xRange);
  const yAxis = computeAxis(allPoints.map(([, y]) => y), yRange);
  const plotArea = { left: xLabel ? 50 : 8, right: 346, top: 10, bottom: 214 };
  const scaleX = (value) => plotArea.left + (plotArea.right - plotArea.left) * xAxis.toFraction(value);
  const scaleY = (value) => plotArea.bottom - (plotArea.bottom - plotArea.top) * yAxis.toFraction(value);

  function createAxes() {
    const createGridLine = (x1, y1, x2, y2) => createElement("line", { x1, y1, x2, y2, stroke: "#e3e7ed" });
    const createLabel = (text, position, anchor = "middle") =>
      createElement("text", { ...position, "text-anchor": anchor }, String(text));
    return [
      xAxis.ticks.map((tick) => [
        createGridLine(scaleX(tick), plotArea.top, scaleX(tick), plotArea.bottom),
        createLabel(tick, { x: scaleX(tick), y: plotArea.bottom + 15 }),
      ]),
      yAxis.ticks.map((tick) => [
        createGridLine(plotArea.left, scaleY(tick), plotArea.right, scaleY(tick)),
        createLabel(tick, { x: plotArea.left - 5, y: scaleY(tick) + 4 }, "end"),
      ]),
      createLabel(xLabel, { x: (plotArea.left + plotArea.right) / 2, y: plotArea.bottom + 32 }),
      createLabel(yLabel, { transform: `translate(11 ${(plotArea.top + plotArea.bottom) / 2}) rotate(-90)` }),
    ];
  }

  function createMarks({ points, color, radius = 4, isLine, isDashed, isHollow }) {
    if (isLine && points.length > 1) {
      return createElement("polyline", {
        points: points.map(([x, y]) => `${scaleX(x)},${scaleY(y)}`).join(" "),
        fill: "none",
        stroke: color,
        "stroke-width": 1.8,
        "stroke-dasharray": isDashed ? "4 3" : false,
      });
    }
    const style = { r: radius, fill: isHollow ? "none" : color, stroke: color, opacity: 0.85 };
    return points.map(([x, y, tooltip]) =>
      createElement("circle", { cx: scaleX(x), cy: scaleY(y), ...style }, tooltip && createElement("title", {}, tooltip)));
  }

  function createLegendEntry({ name, color, isHollow }) {
    const swatch = createElement("i", { style: isHollow ? `border: 1px solid ${color}` : `background: ${color}` });
    return createElement("span", {}, swatch, name);
  }

  const viewBox = `0 0 360 ${xLabel ? 252 : 224}`;
  const namedSeries = seriesList.filter((series) => series.name && series.points.length);
  return [
    createElement("svg", { viewBox, role: "img" }, xLabel && createAxes(), seriesList.map(createMarks)),
    createElement("div", { class: "legend" }, namedSeries.map(createLegendEntry)),
  ];
}
