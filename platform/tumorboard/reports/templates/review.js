// The review page: it shows one case of the queue at a time, and sends the reviewer's decisions.
const PAGE_SIZE = 25;
const KEEP_IMAGES_ADVICE = "restart the server with --set keep_images=true";

const getElement = (id) => document.getElementById(id);
const formatCount = (count) => count.toLocaleString("en");
const sendRequest = createRequestSender(() => getElement("review-key").value);
const fetchJson = async (path, options) => (await sendRequest(path, options)).json();
const fetchStudies = async (record) => [await fetchJson(`review/${record.id}/study`, { method: "POST" })];

// `position` counts from 0 through all pages of `filter`. `record` is the case on screen. It is not in `pageRecords`
// if its state has just changed, and `position` is then that of the case after it.
const state = { filter: "open", position: 0, totalCount: 0, pageRecords: [], record: null, summary: null, hasAllSlices: false };
const undoStack = []; // This page's decisions, as { record, position }.
let isBusy = false;
let latestViewId = 0;

const viewer = new StudyViewer(getElement("viewer"), {
  sendRequest,
  studiesPath: "review/studies",
  reopen: () => fetchStudies(state.record),
});
const decisionPanel = new DecisionPanel({
  onSettle: (record, request) => runAction(() => settleCase(record, request)),
  onUndo: (record) => runAction(() => undoDecision(record, state.filter, state.position)),
  getSliceIndex: () => (state.hasAllSlices ? viewer.sliceIndex : null),
});

function showMessage(textContent, className = "") {
  Object.assign(getElement("message"), { textContent, className });
}

// Runs `action` and shows its error. Input during an action is dropped, because it was not meant for the next case.
async function runAction(action) {
  if (isBusy) return;
  isBusy = document.body.ariaBusy = true;
  try {
    if (getElement("message").className) showMessage("");
    await action();
  } catch (error) {
    showMessage(error.status === 401 ? "Enter a valid review key." : error.message, "alert");
    if (error.status === 401) getElement("sign-in").hidden = false;
  } finally {
    isBusy = document.body.ariaBusy = false;
  }
}

// Loads the page of `filter` that has `position`. Shows `record`, or else the case at that position.
async function loadPosition(filter, requestedPosition, record = null) {
  const summary = await fetchJson("review/summary");
  const position = clampNumber(requestedPosition, 0, Math.max(summary[`${filter}_count`] - 1, 0));
  const offset = position - (position % PAGE_SIZE);
  const order = filter === "open" ? "oldest" : "newest";
  const response = await sendRequest(`review?${new URLSearchParams({ which: filter, order, offset, limit: PAGE_SIZE })}`);
  const pageRecords = await response.json();
  const totalCount = Number(response.headers.get("X-Total-Count"));
  // Reading a page can reveal damaged or newly settled cases, which change the summary.
  if (totalCount < summary[`${filter}_count`]) return loadPosition(filter, position, record);
  const index = pageRecords.findIndex((other) => other.id === record?.id);
  Object.assign(state, { filter, summary, pageRecords, totalCount, position: index < 0 ? position : offset + index });
  showCase(record ?? pageRecords[position - offset] ?? null);
}

// Moves by `step` cases. Within a page, it follows the list on screen even if other reviewers have shortened the queue.
async function moveByCases(step) {
  const index = state.pageRecords.findIndex((other) => other.id === state.record?.id);
  const position = state.position + (index < 0 ? Math.min(step, 0) : step);
  if (index >= 0 && state.pageRecords[index + step]) await selectListedCase(index + step);
  else if (position >= 0 && position < state.totalCount) await loadPosition(state.filter, position);
}

async function selectListedCase(index) {
  const record = await fetchJson(`review/${state.pageRecords[index].id}`);
  state.pageRecords[index] = record;
  state.position += index - (state.position % PAGE_SIZE);
  showCase(record);
}

// Posts a decision on `record`. If another reviewer's came first, shows theirs and throws an error.
async function postDecision(record, route, body) {
  try {
    return await fetchJson(`review/${record.id}/${route}`, createJsonOptions("POST", body));
  } catch (error) {
    if (error.status !== 409) throw error;
    await loadPosition(state.filter, state.position, await fetchJson(`review/${record.id}`));
    throw Object.assign(error, { message: `Another decision on ${getCaseName(record)} came first, so yours was not stored.` });
  }
}

async function settleCase(record, request) {
  const settledRecord = await postDecision(record, "settle", request);
  decisionPanel.clearLabel(record.id);
  undoStack.push({ record: settledRecord, position: state.filter === "open" ? state.position : 0 });
  showMessage(`Settled ${getCaseName(record)} as ${formatLabel(request.label)}.`);
  decisionPanel.showCase((state.record = settledRecord)); // This stays on screen if the next case fails to load.
  await loadPosition(state.filter, state.position, state.filter === "open" ? null : settledRecord);
  scrollTo(0, 0);
}

async function undoDecision(record, filter, position) {
  const stackIndex = undoStack.findIndex((entry) => entry.record.id === record.id);
  const [entry] = stackIndex < 0 ? [] : undoStack.splice(stackIndex, 1);
  const reopenedRecord = await postDecision(record, `undo?decision_count=${record.history.length}`).catch((error) => {
    if (entry && error.status !== 409) undoStack.push(entry);
    throw error;
  });
  showMessage(`Reopened ${getCaseName(record)}.`);
  await loadPosition(filter, position, reopenedRecord);
}

async function undoLastDecision() {
  const entry = undoStack.at(-1);
  if (entry) await undoDecision(entry.record, "open", entry.position);
}

// Shows `record`, or the end of the queue if it is null. Its label buttons appear only together with its images.
async function showCase(record) {
  const viewId = ++latestViewId;
  Object.assign(state, { record, hasAllSlices: false });
  viewer.close();
  decisionPanel.showCase(null);
  getElement("prediction-only").hidden = true;
  const emptyText = state.filter === "open" ? "No case is waiting for review." : "No case has been settled.";
  Object.assign(getElement("placeholder"), { hidden: false, textContent: record ? "Loading…" : emptyText });
  renderQueue();
  if (!record) return;

  const studies = record.has_image ? await fetchStudies(record).catch((error) => error) : null;
  if (viewId !== latestViewId) return;
  getElement("placeholder").hidden = true;
  if (Array.isArray(studies)) {
    state.hasAllSlices = studies[0].series.flatMap((series) => series.slices).length === record.slices.length;
    const uncertainIndex = record.slices.findIndex((slice) => JSON.stringify(slice) === JSON.stringify(record.prediction));
    const isSliceSettled = state.hasAllSlices && record.settled && isLabeledBySlice(record);
    viewer.open(studies, { sliceIndex: isSliceSettled ? record.history.at(-1).slice ?? uncertainIndex : undefined });
    viewer.actionsElement.append(decisionPanel.element);
  } else {
    showPredictionOnly(record, studies);
  }
  decisionPanel.showCase(state.record);
}

// Shows a case whose images were not kept or, if there is an `error`, cannot be loaded.
function showPredictionOnly(record, error) {
  const { prediction } = record;
  const thresholds = Object.entries(prediction.decision_thresholds ?? {}).map(([name, value]) => `${name} ${formatProbability(value)}`);
  const study = {
    prediction: isLabeledBySlice(record) ? null : prediction,
    series: [{ slices: (record.slices.length ? record.slices : [prediction]).map((other) => ({ prediction: other })) }],
    healthy_classes: [],
    reason_texts: REASON_TEXTS,
    threshold_text: thresholds.length > 0 && `The class is chosen by decision thresholds: ${thresholds.join(", ")}.`,
  };
  const lookupAdvice = record.case_id
    ? `Find the scan in your own archive by its case ID, ${record.case_id}.`
    : `It has no case ID. The SHA-256 of its file is ${record.input_sha256}.`;
  const uploadAdvice = `To see it here and to train on it, ${state.summary.keep_images ? "" : `${KEEP_IMAGES_ADVICE} and `}upload it again.`;
  setChildren(
    getElement("image-notice"),
    createElement("h2", {}, error ? "The images cannot be loaded" : "The images of this case are not kept"),
    error && createElement("p", { class: "alert" }, error.message),
    createElement("p", {}, lookupAdvice),
    !error && createElement("p", {}, uploadAdvice),
  );
  setChildren(getElement("summary"), createResultSummary(study, { prediction }, assignClassColors(study)));
  setChildren(getElement("reasons"), createReviewReasons(study, { prediction }));
  getElement("actions").append(decisionPanel.element);
  getElement("prediction-only").hidden = false;
}

function renderQueue() {
  const { filter, position, totalCount, pageRecords, record, summary } = state;
  getElement("sign-in").hidden = true;
  getElement("queue").hidden = getElement("exports").hidden = false;
  getElement("undo-last").hidden = !undoStack.length || Boolean(record?.settled);
  for (const [name, title] of [["open", "Open"], ["settled", "Settled"]]) {
    setChildren(getElement(`${name}-tab`), `${title} ${formatCount(summary[`${name}_count`])}`).ariaSelected = name === filter;
  }
  const isListed = pageRecords.some((other) => other.id === record?.id);
  getElement("position").textContent = isListed ? `${formatCount(position + 1)} of ${formatCount(totalCount)}` : "";
  getElement("previous-case").disabled = position === 0;
  getElement("next-case").disabled = position + Number(isListed) >= totalCount;

  const [pageIndex, pageCount] = [Math.floor(position / PAGE_SIZE), Math.max(Math.ceil(totalCount / PAGE_SIZE), 1)];
  Object.assign(getElement("page-number"), { value: pageIndex + 1, max: pageCount });
  getElement("page-count").textContent = `of ${formatCount(pageCount)}`;
  getElement("previous-page").disabled = pageIndex === 0;
  getElement("next-page").disabled = pageIndex + 1 === pageCount;
  const createListItem = (other, index) => createElement(
    "button",
    { "aria-pressed": String(other.id === record?.id), onclick: () => runAction(() => selectListedCase(index)) },
    createElement("span", {}, getCaseName(other)),
    createElement("span", { class: "muted" }, other.settled && `${formatLabel(other.settled.label)}, `, formatTime(other.time)),
  );
  setChildren(getElement("case-list"), pageRecords.map(createListItem));

  const warnings = [
    !summary.keep_images && `This server does not keep the images of new cases. To review them here, ${KEEP_IMAGES_ADVICE}.`,
    ...summary.damaged_files.map((path) => `A case is not listed, because ${path} is damaged. Restore or delete that file.`),
  ].filter(Boolean);
  setChildren(getElement("warnings"), warnings.join("\n")).hidden = !warnings.length;
}

async function exportDataset() {
  showMessage("Exporting the settled cases…");
  const response = await sendRequest("review/dataset");
  await downloadResponse(response, "reviewed.zip");
  const count = Number(response.headers.get("X-Total-Count"));
  const usage = "To train on it: tumorboard search --from RUN --data DATA --data reviewed.zip";
  const summary = `reviewed.zip has ${formatCount(count)} settled ${count === 1 ? "case" : "cases"}.`;
  showMessage([summary, response.headers.get("X-Left-Out"), usage].filter(Boolean).join(" "));
}

function handleKey(event) {
  if (getElement("queue").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  const { key, target } = event;
  if (key === "Enter" && event.repeat) return event.preventDefault();
  if (key === "Enter" && (target === document.body || target.matches(".decision input, canvas"))) return decisionPanel.settleCase();
  if (target.matches("textarea, select, input:not([type=checkbox], [type=range])")) return key === "Escape" && target.blur();
  if (event.repeat || isBusy) return;
  if (/^\d$/.test(key)) decisionPanel.chooseLabelByNumber(Number(key));
  const actions = {
    n: () => moveByCases(1),
    p: () => moveByCases(-1),
    u: () => (state.record?.settled ? undoDecision(state.record, state.filter, state.position) : undoLastDecision()),
  };
  if (key.toLowerCase() in actions) runAction(actions[key.toLowerCase()]);
}

const loadPage = (pageIndex) => loadPosition(state.filter, PAGE_SIZE * clampNumber(pageIndex, 0, getElement("page-number").max - 1));
const clickActions = {
  "open-tab": () => loadPosition("open", 0),
  "settled-tab": () => loadPosition("settled", 0),
  "previous-case": () => moveByCases(-1),
  "next-case": () => moveByCases(1),
  "previous-page": () => loadPage(Math.floor(state.position / PAGE_SIZE) - 1),
  "next-page": () => loadPage(Math.floor(state.position / PAGE_SIZE) + 1),
  "export-dataset": exportDataset,
  "export-table": async () => downloadResponse(await sendRequest("review/export"), "review.csv"),
};
for (const [id, action] of Object.entries(clickActions)) getElement(id).onclick = () => runAction(action);
getElement("undo-last").onclick = ignoreRepeatedClicks(() => runAction(undoLastDecision));
getElement("page-number").onchange = ({ target }) => {
  target.blur();
  runAction(() => loadPage(Math.floor(target.value) - 1));
};
getElement("sign-in").onsubmit = (event) => {
  event.preventDefault();
  document.activeElement.blur();
  runAction(() => loadPosition("open", 0).catch((error) => {
    throw error.status === 404 ? new Error("This server has no review queue, because it runs with log=false.") : error;
  }));
};
getElement("list-details").open = matchMedia("(min-width: 52.01rem)").matches;
document.addEventListener("keydown", handleKey);
