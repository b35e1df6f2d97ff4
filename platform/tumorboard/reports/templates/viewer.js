// The study viewer, which the upload page and the review page share. Include viewer_bundle.js and viewer.css.
const DEFAULT_OPACITY_PERCENT = 55;
const OVERLAY_PREFETCH_COUNT = 24; // The slices nearest to the one on screen, for a fast method.
const PAGE_KEY_STEP = 10;
// The anatomical directions at the top, right, bottom and left of an upright slice.
const PLANE_MARKERS = { axial: "ALPR", coronal: "SLIR", sagittal: "SPIA" };

class StudyViewer {
  // The embedding page's own controls, below the probabilities.
  actionsElement = createElement("div", { class: "viewer-actions" });
  #state = null; // Null while no study is open.
  #isRenderScheduled = false;
  #usesPointer = false;

  // `sendRequest` comes from createRequestSender. `reopen()` returns the open studies anew if the server has evicted
  // them. The optional `reclassify()` is offered once their model has been replaced.
  constructor(element, { sendRequest, studiesPath, reopen, reclassify }) {
    Object.assign(this, { element, sendRequest, studiesPath, reopen, reclassify });
    this.viewport = new Viewport({
      onScroll: (sliceCount) => this.#selectPosition(this.#state.position + sliceCount),
      onWindow: (widthFactor, levelShift) => this.#adjustWindow(widthFactor, levelShift),
      onTransform: () => this.#scheduleRender(),
    });
    this.strip = new EvidenceStrip((position) => this.#selectPosition(position));
    this.#buildElements();
    new ResizeObserver(() => this.#scheduleRender()).observe(this.viewport.canvas);
    document.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  // The index, through all series of its study, of the slice on screen.
  get sliceIndex() {
    return this.#state?.slice.index;
  }

  // Shows `studies`, the server's StudyView objects, at `sliceIndex` of the first or else at its key slice.
  open(studies, { sliceIndex } = {}) {
    this.close();
    const tabs = studies.flatMap((study) => {
      const classColors = assignClassColors(study);
      return study.series.map((series) => ({ study, series, classColors, window: [0, series.white_level] }));
    });
    const studyBySlice = new Map(tabs.flatMap(({ study, series }) => series.slices.map((slice) => [slice, study])));
    const state = { studies, tabs, controller: new AbortController(), isModelReplaced: false };
    const fetchSlice = (slice, suffix, options) => this.#sendSliceRequest(state, studyBySlice.get(slice), slice, suffix, options);
    state.pixelLoader = new PixelLoader(fetchSlice, (slice) => slice === state.slice && this.#scheduleRender());
    state.overlayLoader = new OverlayLoader(
      ({ slice, query }, signal) => fetchSlice(slice, `/overlay?${query}`, { signal }),
      () => this.#scheduleRender(),
    );
    this.#state = state;
    this.#resetControls();
    this.element.hidden = false;
    this.#selectSlice(studies[0], sliceIndex ?? studies[0].key_slice);
    this.#render();
  }

  // Hides the viewer, and aborts its requests.
  close() {
    this.#state?.pixelLoader.setPriorities([]);
    this.#state?.overlayLoader.setPriorities([]);
    this.#state?.controller.abort();
    this.#state = null;
    this.element.hidden = true;
  }

  // Tells the viewer that the server now serves `modelName`.
  setServedModel(modelName) {
    if (!this.#state) return;
    this.#state.isModelReplaced = modelName !== this.#state.studies[0].model;
    this.#state.overlayLoader.clearErrors();
    this.#refresh();
  }

  setCaseId(caseId) {
    for (const study of this.#state.studies) study.case_id = caseId;
    this.#scheduleRender();
  }

  // Replaces the IDs of studies that the server has evicted. If another model has classified them, they open anew.
  reopenStudies() {
    const state = this.#state;
    const replaceStudies = (studies) => {
      if (state !== this.#state) return;
      if (studies[0].model !== state.studies[0].model) this.open(studies);
      else for (const [index, study] of state.studies.entries()) study.id = studies[index].id;
    };
    return (state.reopening ??= this.reopen().then(replaceStudies).finally(() => (state.reopening = null)));
  }

  // Tells the loaders what is on screen, and redraws.
  #refresh() {
    if (!this.#state) return;
    const { pixelLoader, overlayLoader, tabs, tab, isModelReplaced } = this.#state;
    const listNearestSlices = (other) => {
      const position = this.#findMatchingPosition(other);
      const distances = other.series.slices.map((slice, index) => ({ slice, distance: Math.abs(index - position) }));
      return distances.sort((first, second) => first.distance - second.distance).map(({ slice }) => slice);
    };
    const nearestSlices = listNearestSlices(tab);
    const otherSeries = tabs.filter((other) => other !== tab).map(listNearestSlices);
    // The targets of Home and End and the matching slice of each other series come early, so that a jump is immediate.
    pixelLoader.setPriorities([...new Set([
      ...nearestSlices.slice(0, 3),
      tab.series.slices[0],
      tab.series.slices.at(-1),
      ...otherSeries.map(([slice]) => slice),
      ...nearestSlices.slice(3),
      ...otherSeries.flatMap((slices) => slices.slice(1)),
    ])]);
    const requests = nearestSlices.slice(0, OVERLAY_PREFETCH_COUNT).map((slice) => this.#createOverlayRequest(slice));
    const isEnabled = this.parts.showOverlay.checked && !isModelReplaced;
    overlayLoader.setPriorities(isEnabled ? requests.filter(({ isSlow }, index) => index === 0 || !isSlow) : []);
    this.#scheduleRender();
  }

  #buildElements() {
    const parts = (this.parts = {});
    const createPart = (name, tag, attributes = {}, ...children) =>
      (parts[name] = createElement(tag, { "data-part": name, ...attributes }, ...children));
    const createLabel = (...children) => createElement("label", {}, children);
    const onchange = () => this.#refresh();
    // After a choice with the pointer, the arrow keys scroll the slices again instead of changing the control.
    this.element.addEventListener("pointerdown", () => (this.#usesPointer = true));
    this.element.addEventListener("keydown", () => (this.#usesPointer = false));
    this.element.addEventListener("change", ({ target }) => this.#usesPointer && target.matches(".toolbar *") && target.blur());
    const toolButtons = Object.entries(VIEWPORT_TOOLS).map(([tool, text]) =>
      createElement("button", { value: tool, onclick: () => this.#selectTool(tool) }, text));
    const legend = createPart(
      "legend",
      "div",
      { class: "legend" },
      createPart("legendTitle", "div"),
      createElement("i"),
      createElement("div", { class: "legend-ends" }, createElement("span", {}, "none"), createElement("span", {}, "this slice's peak")),
    );
    const stage = createElement(
      "div",
      { class: "stage" },
      this.viewport.canvas,
      createPart("markers", "div"),
      createPart("chart", "div", { class: "chart" }),
      createPart("caseCorner", "div", { class: "corner top left" }),
      createPart("sliceCorner", "div", { class: "corner top right" }),
      createPart("displayCorner", "div", { class: "corner bottom left" }),
      createElement("div", { class: "corner bottom right" }, createPart("overlayStatus", "div"), legend),
      createPart("stageMessage", "p", { class: "stage-message" }),
    );
    const toolbar = createElement(
      "div",
      { class: "toolbar" },
      createPart("tools", "div", { class: "segmented", role: "group", "aria-label": "What dragging does" }, toolButtons),
      createElement("button", { onclick: () => this.#resetDisplay(), title: "Reset the window and the zoom (R)" }, "Reset"),
      createPart("keySlice", "button", { onclick: () => this.#selectKeySlice(), title: "The strongest evidence (K)" }, "Key slice"),
      createLabel(createPart("showOverlay", "input", { type: "checkbox", checked: "", onchange, title: "Key: O" }), "Overlay"),
      createPart("method", "select", { onchange, "aria-label": "Method" }),
      createPart("target", "select", { onchange, "aria-label": "Class to explain" }),
      createPart("opacity", "input", {
        type: "range", max: 100, value: DEFAULT_OPACITY_PERCENT, "aria-label": "Opacity", title: "Opacity", oninput: () => this.#scheduleRender(),
      }),
    );
    const panel = createElement(
      "aside",
      {},
      createPart("summary", "section"),
      this.actionsElement,
      createPart("reasons", "section"),
      createElement("section", {}, createElement("h3", {}, "What the model cannot know"), createPart("limitations", "ul", { class: "muted" })),
      createPart("caption", "section"),
      createElement(
        "section",
        { class: "report" },
        createPart("notes", "input", { maxlength: 4000, placeholder: "Notes for the PDF", "aria-label": "Notes for the PDF" }),
        createPart("download", "button", { onclick: () => this.#downloadReport() }, "Download the PDF"),
        createPart("reportStatus", "p", { role: "status" }),
      ),
    );
    const banner = createPart(
      "banner",
      "p",
      { class: "banner", role: "alert" },
      createPart("bannerText", "span"),
      this.reclassify && createElement("button", { onclick: () => this.reclassify() }, "Classify again"),
    );
    const tabList = createPart("tabs", "div", { class: "tabs", role: "tablist", "aria-label": "Series" });
    setChildren(this.element, createElement("div", { class: "display" }, banner, tabList, stage, this.strip.element, toolbar), panel);
    this.element.classList.add("viewer");
    this.element.hidden = true;
    this.#selectTool("scroll");
  }

  // Fills the controls for the open studies. The method stays selected from one study to the next if it is fast.
  #resetControls() {
    const { parts } = this;
    const { tabs, studies: [study] } = this.#state;
    const createOptions = (names) => names.map((name) => createElement("option", { value: name }, name));
    const slowMethods = study.methods.filter((name) => !study.fast_methods.includes(name));
    const method = study.fast_methods.includes(parts.method.value) ? parts.method.value : study.default_method;
    setChildren(parts.method, createOptions(study.fast_methods), createElement("optgroup", { label: "On request" }, createOptions(slowMethods)));
    parts.method.value = method;
    setChildren(parts.target, createElement("option", { value: "" }, "predicted class"), createOptions([...tabs[0].classColors.keys()]));
    setChildren(parts.limitations, study.limitations.map((text) => createElement("li", {}, text)));
    const createTab = (tab, index) => createElement(
      "button",
      { role: "tab", onclick: () => this.#selectTab(tab) },
      tab.series.name || `Series ${index + 1}`,
      createElement("small", {}, tab.series.slices.length > 1 && ` (${tab.series.slices.length})`),
    );
    setChildren(parts.tabs, tabs.map(createTab)).hidden = tabs.length === 1;
    parts.notes.value = parts.reportStatus.textContent = "";
    parts.download.disabled = false;
    this.viewport.resetTransform();
  }

  async #sendSliceRequest(state, study, slice, suffix = "", options = {}) {
    const signal = AbortSignal.any([state.controller.signal, ...(options.signal ? [options.signal] : [])]);
    const sendOnce = () => this.sendRequest(`${this.studiesPath}/${study.id}/slices/${slice.index}${suffix}`, { ...options, signal });
    const requestedId = study.id;
    try {
      return await sendOnce().catch(async (error) => {
        if (error.status !== 404 || signal.aborted) throw error;
        if (study.id === requestedId) await this.reopenStudies();
        return sendOnce();
      });
    } catch (error) {
      if (error.status === 409) {
        state.isModelReplaced = true;
        this.#refresh();
      }
      throw error;
    }
  }

  #createOverlayRequest(slice) {
    const { studies, tab: { study } } = this.#state;
    const method = this.parts.method.value;
    const target = this.parts.target.value || (study.prediction ?? slice.prediction).label;
    const query = new URLSearchParams({ method, target });
    const key = `${studies.indexOf(study)} ${slice.index} ${query}`;
    return { slice, method, target, query, key, isSlow: !study.fast_methods.includes(method) };
  }

  #selectSlice(study, sliceIndex) {
    const tab = this.#state.tabs.findLast((other) => other.study === study && other.series.slices[0].index <= sliceIndex);
    this.#selectPosition(sliceIndex - tab.series.slices[0].index, tab);
  }

  #selectKeySlice() {
    const { study } = this.#state.tab;
    this.#selectSlice(study, study.key_slice);
  }

  #selectPosition(requestedPosition, tab = this.#state.tab) {
    const position = clampNumber(requestedPosition, 0, tab.series.slices.length - 1);
    Object.assign(this.#state, { tab, position, slice: tab.series.slices[position] });
    this.#refresh();
  }

  #selectTab(tab) {
    if (!tab) return;
    // Remembering the position undoes the rounding of a switch to a series with fewer slices.
    const position = this.#findMatchingPosition(tab);
    this.#state.previousView = { tab: this.#state.tab, position: this.#state.position, nextSlice: tab.series.slices[position] };
    this.#selectPosition(position, tab);
    this.parts.tabs.children[this.#state.tabs.indexOf(tab)].scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  // Returns the position in the series of `tab` that is as far through it as the slice on screen is through its own.
  #findMatchingPosition(tab) {
    const { previousView, slice, position, tab: { series } } = this.#state;
    if (previousView?.tab === tab && previousView.nextSlice === slice) return previousView.position;
    return Math.floor(((position + 0.5) / series.slices.length) * tab.series.slices.length);
  }

  #selectTool(tool) {
    this.viewport.tool = this.viewport.canvas.dataset.tool = tool;
    for (const button of this.parts.tools.children) button.ariaPressed = button.value === tool;
  }

  #adjustWindow(widthFactor, levelShift) {
    const { tab } = this.#state;
    const [blackLevel, whiteLevel] = tab.window;
    const defaultWidth = tab.series.white_level;
    const width = clampNumber((whiteLevel - blackLevel) * widthFactor, defaultWidth / 100, defaultWidth * 100);
    const level = (blackLevel + whiteLevel) / 2 + levelShift * width;
    tab.window = [level - width / 2, level + width / 2];
    this.#scheduleRender();
  }

  #resetDisplay() {
    const { tab } = this.#state;
    tab.window = [0, tab.series.white_level];
    this.viewport.resetTransform();
    this.#scheduleRender();
  }

  #handleKey(event) {
    if (!this.#state || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches("textarea, input:not([type=checkbox], [type=file]), select, dialog *")) return;
    const { position, tabs, tab } = this.#state;
    const moveSlice = (step) => () => this.#selectPosition(position + step);
    // With one series, the horizontal arrows move along the strip.
    const moveTab = (step) => (tabs.length > 1 ? () => this.#selectTab(tabs[tabs.indexOf(tab) + step]) : moveSlice(step));
    const actions = {
      arrowup: moveSlice(-1),
      arrowdown: moveSlice(1),
      pageup: moveSlice(-PAGE_KEY_STEP),
      pagedown: moveSlice(PAGE_KEY_STEP),
      home: moveSlice(-Infinity),
      end: moveSlice(Infinity),
      arrowleft: moveTab(-1),
      arrowright: moveTab(1),
      o: () => this.parts.showOverlay.click(),
      r: () => this.#resetDisplay(),
      k: () => this.#selectKeySlice(),
    };
    const action = actions[event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    action();
  }

  async #downloadReport() {
    const { parts } = this;
    const state = this.#state;
    const { method, target } = this.#createOverlayRequest(state.slice);
    const options = createJsonOptions("POST", {
      method: parts.showOverlay.checked ? method : null,
      target,
      window: state.tab.window,
      opacity: parts.opacity.value / 100,
      notes: parts.notes.value,
    });
    const setStatus = (textContent, className) => {
      if (state !== this.#state) return;
      Object.assign(parts.reportStatus, { textContent, className });
      parts.download.disabled = className === "muted";
    };
    setStatus("Writing the report…", "muted");
    try {
      await downloadResponse(await this.#sendSliceRequest(state, state.tab.study, state.slice, "/report", options), "report.pdf");
      setStatus("", "");
    } catch (error) {
      setStatus(error.message, "alert");
    }
  }

  #scheduleRender() {
    if (this.#isRenderScheduled) return;
    this.#isRenderScheduled = true;
    requestAnimationFrame(() => {
      this.#isRenderScheduled = false;
      if (this.#state) this.#render();
    });
  }

  // Derives everything on screen from the state, so that an overlay never appears on another slice.
  #render() {
    const { parts } = this;
    const { tabs, tab, position, slice, pixelLoader, overlayLoader, isModelReplaced } = this.#state;
    const { study, series, classColors, window } = tab;
    const pixels = pixelLoader.getResult(slice);
    const request = this.#createOverlayRequest(slice);
    const isOverlayShown = parts.showOverlay.checked && !isModelReplaced;
    const overlay = isOverlayShown ? overlayLoader.getResult(request) : null;
    const heatmap = overlay?.image && !overlay.is_chart ? overlay.image : null;

    parts.banner.hidden = !isModelReplaced;
    parts.bannerText.textContent = `This result is from ${study.model}, which the server has replaced, so it has no overlays and no PDF.`;
    for (const [index, button] of [...parts.tabs.children].entries()) button.ariaSelected = tabs[index] === tab;
    parts.keySlice.hidden = study.series.length === 1 && series.slices.length === 1;
    this.strip.drawSlices(series.slices, position, classColors);
    const opacity = parts.opacity.value / 100;
    this.viewport.drawSlice({ values: pixels?.values, shape: slice.shape, aspectRatio: slice.aspect_ratio, window, heatmap, opacity });
    this.viewport.canvas.dataset.slice = pixels?.values ? slice.index : "";
    parts.stageMessage.textContent = pixels?.values ? "" : pixels?.error.message ?? "Loading…";
    this.#renderCorners();

    setChildren(parts.chart, overlay?.is_chart && overlay.image).hidden = !overlay?.is_chart;
    parts.legend.hidden = !heatmap;
    parts.legendTitle.textContent = heatmap ? `${overlay.method} for ${overlay.target}` : "";
    parts.overlayStatus.textContent = isOverlayShown && !overlay ? `Computing ${request.method}…` : overlay?.error?.message ?? "";

    setChildren(parts.summary, createResultSummary(study, slice, classColors));
    setChildren(parts.reasons, createReviewReasons(study, slice));
    // The previous caption stays while the next overlay is computed, so that the panel does not jump.
    if (overlay?.image || !isOverlayShown || parts.caption.dataset.method !== request.method) {
      const sentences = overlay?.image ? [overlay.caption, ...overlay.notes] : [];
      if (heatmap) sentences.push("Colors are relative to each slice's peak, so even a normal slice has one. They are not a tumor outline.");
      setChildren(parts.caption, createElement("h3", {}, "Overlay"), createElement("p", { class: "muted" }, sentences.join(" ")));
      parts.caption.hidden = !sentences.length;
      parts.caption.dataset.method = request.method;
    }
  }

  #renderCorners() {
    const { slice, tab: { study, series, window: [blackLevel, whiteLevel] } } = this.#state;
    const setLines = (element, ...lines) => setChildren(element, lines.map((line) => line && createElement("div", {}, line)));
    const formatValue = (value) => (series.white_level < 100 ? value.toPrecision(3) : value.toFixed(0));
    const isVolume = slice.prediction.slice !== null;
    setChildren(this.parts.markers, [...(PLANE_MARKERS[slice.plane] ?? "")].map((letter) => createElement("b", { class: "marker" }, letter)));
    setLines(this.parts.caseCorner, study.case_id && `Case ${study.case_id}`, series.name);
    setLines(
      this.parts.sliceCorner,
      isVolume && `Slice ${slice.prediction.slice} (0–${series.slices.at(-1).prediction.slice})`,
      formatPredictedClass(slice.prediction),
      isUnfamiliar(slice.prediction) && "unlike the training images",
    );
    setLines(
      this.parts.displayCorner,
      `W ${formatValue(whiteLevel - blackLevel)}  L ${formatValue((blackLevel + whiteLevel) / 2)}`,
      `${slice.shape[1]} × ${slice.shape[0]}, zoom ${this.viewport.zoom.toFixed(1)}`,
      `Model ${study.model}`,
    );
  }
}
