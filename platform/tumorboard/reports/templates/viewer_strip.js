// The strip below the image: one column for each slice of a series, with its probabilities stacked by class.
const CLASS_COLORS = ["#56b4e9", "#e6b422", "#cc79a7", "#2fc498", "#9d86e0", "#e07b39", "#f0e442", "#c4ccd6"];
const HEALTHY_CLASS_COLOR = "#465263";
const REVIEW_FLAG_COLOR = "#ff8a75";
const FLAG_ROW_HEIGHT = 7;
const UNFAMILIAR_OPACITY = 0.3;

const isUnfamiliar = (prediction) => prediction.review_reasons.includes("unfamiliar");

// Returns a Map from each class of `study` to its color, with the healthy classes last.
function assignClassColors(study) {
  const classes = Object.keys(study.series[0].slices[0].prediction.probabilities);
  const tumorClasses = classes.filter((name) => !study.healthy_classes.includes(name));
  return new Map([
    ...tumorClasses.map((name, index) => [name, CLASS_COLORS[index % CLASS_COLORS.length]]),
    ...study.healthy_classes.map((name) => [name, HEALTHY_CLASS_COLOR]),
  ]);
}

class EvidenceStrip {
  canvas = createElement("canvas", { role: "slider", tabindex: 0, "aria-label": "Slice", "aria-valuemin": 0 });
  #key = createElement("p", { class: "strip-key" });
  element = createElement("div", { class: "strip" }, this.canvas, this.#key);
  #slices = [];

  // `onSelect(position)` receives the position in the series of the slice that is clicked or dragged over.
  constructor(onSelect) {
    const selectSlice = (event) => onSelect(Math.floor((event.offsetX / this.canvas.clientWidth) * this.#slices.length));
    this.canvas.onpointerdown = (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      selectSlice(event);
    };
    this.canvas.onpointermove = (event) => this.canvas.hasPointerCapture(event.pointerId) && selectSlice(event);
  }

  drawSlices(slices, selectedPosition, classColors) {
    if (slices !== this.#slices) this.#showKey(slices, classColors);
    this.#slices = slices;
    this.element.hidden = slices.length === 1;
    Object.assign(this.canvas, { ariaValueMax: slices.length - 1, ariaValueNow: selectedPosition });
    const { context, width, height } = prepareCanvas(this.canvas);
    const barHeight = height - FLAG_ROW_HEIGHT;
    const getLeft = (position) => Math.round((position * width * devicePixelRatio) / slices.length) / devicePixelRatio;
    for (const [position, { prediction }] of slices.entries()) {
      const left = getLeft(position);
      const columnWidth = getLeft(position + 1) - left - (width / slices.length > 8 ? 1 : 0);
      let top = barHeight;
      context.globalAlpha = isUnfamiliar(prediction) ? UNFAMILIAR_OPACITY : 1;
      for (const [name, color] of classColors) {
        const segmentHeight = barHeight * prediction.probabilities[name];
        top -= segmentHeight;
        context.fillStyle = color;
        context.fillRect(left, top, columnWidth, segmentHeight);
      }
      Object.assign(context, { globalAlpha: 1, fillStyle: REVIEW_FLAG_COLOR });
      if (prediction.needs_review) context.fillRect(left, barHeight + 3, columnWidth, FLAG_ROW_HEIGHT - 3);
    }
    Object.assign(context, { strokeStyle: "#fff", lineWidth: 2 });
    context.strokeRect(getLeft(selectedPosition), 1, width / slices.length, height - 2);
  }

  #showKey(slices, classColors) {
    const createEntry = (text, style) => createElement("span", {}, createElement("i", { style }), text);
    const predictions = slices.map((slice) => slice.prediction);
    setChildren(
      this.#key,
      createElement("span", {}, "Probability by slice:"),
      [...classColors].map(([name, color]) => createEntry(name, `background: ${color}`)),
      predictions.some((prediction) => prediction.needs_review) && createEntry("flagged", `background: ${REVIEW_FLAG_COLOR}; height: 4px`),
      predictions.some(isUnfamiliar) && createEntry("faded: unlike the training images", `background: ${CLASS_COLORS[0]}; opacity: ${UNFAMILIAR_OPACITY}`),
    );
  }
}
