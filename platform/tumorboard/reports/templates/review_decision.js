// The review page's panel for one case: its label buttons or its decision, and its history.
const NO_CLASS_TEXT = "none of these";
const MAX_LABEL_SHORTCUT = 9;

const formatTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const formatLabel = (label) => label ?? NO_CLASS_TEXT;
const getCaseName = (record) => record.case_id ?? `Input ${record.input_sha256.slice(0, 12)}`;
const isLabeledBySlice = (record) => record.slices.length > 0 && record.prediction.slice !== null;

// Wraps a click handler so that it ignores a double-click's second click, which may arrive after the page has changed.
const ignoreRepeatedClicks = (handleClick) => (event) => event.detail <= 1 && handleClick();

// Names the slice that a label describes. `sliceIndex` counts through all series, and null is the most uncertain slice.
function describeSlice(record, sliceIndex) {
  return isLabeledBySlice(record) ? `slice ${(record.slices[sliceIndex] ?? record.prediction).slice} ` : "";
}

class DecisionPanel {
  element = createElement("div", { class: "decision" });
  #drafts = new Map(); // The unsent input by the ID of each case. Its `label` is undefined until one is chosen.
  #record = null;
  #labelButtons = new Map();
  #settleButton = null;

  // `onSettle(record, request)` and `onUndo(record)` send a decision. `getSliceIndex()` returns the slice on screen.
  constructor({ onSettle, onUndo, getSliceIndex }) {
    Object.assign(this, { onSettle, onUndo, getSliceIndex });
  }

  // Shows the case `record`, or nothing if it is null.
  showCase(record) {
    this.#record = record;
    this.#labelButtons.clear();
    const content = record && (record.settled ? this.#createDecision() : this.#createForm());
    setChildren(this.element, content, record && this.#createHistory());
  }

  // Keeps the note of the case `recordId` for a later decision, but not its label.
  clearLabel(recordId) {
    delete this.#drafts.get(recordId)?.label;
  }

  // Chooses the class with the shortcut `number`, from 1. 0 is none of the classes.
  chooseLabelByNumber(number) {
    const labels = [...this.#labelButtons.keys()];
    if (number < labels.length) this.#chooseLabel(labels.at(number - 1));
  }

  settleCase() {
    if (!this.#labelButtons.size || this.#draft.label === undefined) return;
    this.onSettle(this.#record, { ...this.#draft });
  }

  get #draft() {
    if (!this.#drafts.has(this.#record.id)) this.#drafts.set(this.#record.id, { note: "", patient: "", slice: null });
    return this.#drafts.get(this.#record.id);
  }

  #chooseLabel(label) {
    // The slice is fixed with the label, so that scrolling on does not move the label to another one.
    Object.assign(this.#draft, { label, slice: isLabeledBySlice(this.#record) ? this.getSliceIndex() : null });
    this.#updateButtons();
    this.#settleButton.focus({ preventScroll: true });
  }

  #updateButtons() {
    const { label, slice } = this.#draft;
    for (const [buttonLabel, button] of this.#labelButtons) button.ariaPressed = buttonLabel === label;
    this.#settleButton.disabled = label === undefined;
    const text = `Settle ${describeSlice(this.#record, slice)}as ${formatLabel(label)} `;
    setChildren(this.#settleButton, label === undefined ? "Choose a class to settle" : [text, createElement("kbd", {}, "Enter")]);
  }

  #createForm() {
    const [record, draft] = [this.#record, this.#draft];
    for (const [index, label] of [...Object.keys(record.prediction.probabilities), null].entries()) {
      const number = label === null ? 0 : index + 1;
      const shortcut = number <= MAX_LABEL_SHORTCUT && [createElement("kbd", { "aria-hidden": "true" }, number), " "];
      const onclick = ignoreRepeatedClicks(() => this.#chooseLabel(label));
      this.#labelButtons.set(label, createElement("button", { onclick }, shortcut, formatLabel(label)));
    }
    const createInput = (field, name, placeholder, maxlength) => createElement("input", {
      "aria-label": name, placeholder, maxlength, autocomplete: "off", value: draft[field], oninput: ({ target }) => (draft[field] = target.value),
    });
    this.#settleButton = createElement("button", { class: "primary", onclick: ignoreRepeatedClicks(() => this.settleCase()) });
    this.#updateButtons();
    const sliceScope = this.getSliceIndex() === null ? describeSlice(record, null) : "the slice on screen";
    const scope = isLabeledBySlice(record) ? sliceScope : record.slices.length ? "the whole study" : "this image";
    return [
      createElement("h3", {}, `Your label for ${scope}`),
      createElement("div", { class: "labels", role: "group", "aria-label": "Class" }, [...this.#labelButtons.values()]),
      createInput("note", "Note", "Note", 1000),
      !record.patient_pseudonym && createInput("patient", "Patient ID", "Patient ID, if known (stored only as a hash)", 128),
      this.#settleButton,
    ];
  }

  #createDecision() {
    const record = this.#record;
    const { label, slice, note } = record.history.at(-1);
    const onclick = ignoreRepeatedClicks(() => this.onUndo(record));
    return [
      createElement("h3", {}, "Reviewer's decision"),
      createElement("p", {}, `Settled ${describeSlice(record, slice)}as `, createElement("b", {}, formatLabel(label)), "."),
      note && createElement("p", {}, note),
      createElement("button", { onclick }, "Undo this decision ", createElement("kbd", {}, "U")),
    ];
  }

  #createHistory() {
    const record = this.#record;
    const describeDecision = ({ action, label, slice, note }) =>
      action === "reopen" ? "reopened" : `settled ${describeSlice(record, slice)}as ${formatLabel(label)}${note && ` (${note})`}`;
    const lines = [
      `${formatTime(record.time)}: flagged by ${record.prediction.model}`,
      ...record.history.map((decision) => `${formatTime(decision.time)}: ${describeDecision(decision)}`),
    ];
    return [createElement("h3", {}, "History"), createElement("ol", { class: "muted" }, lines.map((line) => createElement("li", {}, line)))];
  }
}
