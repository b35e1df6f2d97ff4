// The upload page. It sends a scan once, and shows it in the study viewer.
const MODEL_POLL_INTERVAL_MS = 3000;

const getElement = (id) => document.getElementById(id);
const sendRequest = createRequestSender(() => getElement("api-key").value);
const viewer = new StudyViewer(getElement("viewer"), {
  sendRequest,
  studiesPath: "studies",
  reopen: () => postUpload(upload),
  reclassify: () => openFiles(upload.files, upload.caseId, upload.covariates),
});

// The scan that is open or being sent: its `files`, `caseId`, `covariates`, `studyIds` and the `controller` that aborts it.
let upload = null;
let servedModel = null;

function showMessage(text, className = "muted") {
  Object.assign(getElement("message"), { textContent: text, className });
}

function showError(error) {
  if (error.status === 401) getElement("api-key-label").hidden = false;
  showMessage(error.status === 401 ? "Enter a valid API key." : error.message, "alert");
}

// Returns the covariates that are filled in, by name.
function readCovariates() {
  const controls = [...getElement("covariates").children].map((label) => label.control);
  return Object.fromEntries(controls.filter(({ value }) => value).map(({ dataset, value }) => [dataset.name, value]));
}

// Adds a field for each covariate of the served model. Existing fields keep their values.
async function loadCovariateFields() {
  const { covariates = [] } = await (await sendRequest("model")).json();
  const values = readCovariates();
  getElement("covariates").replaceChildren(...covariates.map(({ name, categories }) => {
    const control = document.createElement(categories.length ? "select" : "input");
    if (categories.length) control.append(new Option("unknown", ""), ...categories.map((category) => new Option(category, category)));
    else control.placeholder = "A number, or empty if unknown";
    control.dataset.name = name;
    control.value = Object.hasOwn(values, name) ? values[name] : "";
    const label = document.createElement("label");
    label.append(name, control);
    return label;
  }));
}

// Sends the files of `pendingUpload`, sets its `studyIds`, and returns the studies.
async function postUpload(pendingUpload) {
  const body = new FormData();
  for (const file of pendingUpload.files) body.append("file", file);
  if (pendingUpload.caseId) body.append("case_id", pendingUpload.caseId);
  body.append("covariates", JSON.stringify(pendingUpload.covariates));
  const response = await sendRequest("studies", { method: "POST", body, signal: pendingUpload.controller.signal });
  const studies = await response.json();
  const leftOutText = decodeURIComponent(response.headers.get("X-Left-Out") ?? "");
  Object.assign(getElement("left-out"), { textContent: leftOutText, hidden: !leftOutText });
  pendingUpload.studyIds = studies.map((study) => study.id);
  return studies;
}

// Returns to the upload form, and frees the server's memory.
function closeUpload() {
  viewer.close();
  upload?.controller.abort();
  // The server evicts a study by itself, so a failure needs no handling.
  for (const id of upload?.studyIds ?? []) sendRequest(`studies/${id}`, { method: "DELETE" }).catch(() => {});
  upload = null;
  getElement("upload").hidden = false;
  for (const id of ["study-controls", "left-out", "progress"]) getElement(id).hidden = true;
  showMessage("");
}

// Classifies and shows `files`, which may be a promise. The form's case ID and covariates move to the scan,
// and so never apply to the next one.
async function openFiles(files, caseId = getElement("case-id").value.trim(), covariates = readCovariates()) {
  closeUpload();
  const pendingUpload = (upload = { caseId, covariates, controller: new AbortController() });
  getElement("case-id").value = "";
  getElement("covariates").reset();
  getElement("progress").hidden = false;
  showMessage(`Uploading and classifying${caseId && ` case ${caseId}`}…`);
  try {
    pendingUpload.files = await files;
    const studies = await postUpload(pendingUpload);
    if (pendingUpload !== upload) return;
    getElement("upload").hidden = true;
    getElement("study-controls").hidden = false;
    viewer.open(studies);
  } catch (error) {
    if (pendingUpload !== upload) return;
    pendingUpload.needsKey = error.status === 401;
    getElement("progress").hidden = true;
    getElement("case-id").value ||= caseId;
    for (const { control } of getElement("covariates").children) control.value ||= covariates[control.dataset.name] ?? "";
    showError(error);
  }
}

async function correctCaseId(event) {
  event.preventDefault();
  const caseId = getElement("corrected-case-id").value.trim();
  const correctedUpload = upload;
  const sendCorrections = () =>
    Promise.all(correctedUpload.studyIds.map((id) => sendRequest(`studies/${id}`, createJsonOptions("PATCH", { case_id: caseId }))));
  try {
    await sendCorrections().catch(async (error) => {
      if (error.status !== 404) throw error;
      await viewer.reopenStudies();
      await sendCorrections();
    });
    correctedUpload.caseId = caseId;
    if (correctedUpload === upload) viewer.setCaseId(caseId);
    getElement("case-id-dialog").close();
  } catch (error) {
    getElement("case-id-message").textContent = error.message;
  }
}

// Shows the served model's name, and tells the viewer when it changes.
async function pollServedModel() {
  try {
    const { model } = await (await fetch("health")).json();
    if (servedModel && model !== servedModel) {
      viewer.setServedModel(model);
      loadCovariateFields().catch(showError);
    }
    servedModel = model;
    getElement("model").textContent = `Serving ${model}.`;
  } catch {
    getElement("model").textContent = "The server cannot be reached.";
  }
}

function takeChosenFiles(input) {
  const files = [...input.files];
  input.value = ""; // Choosing the same files again must fire another change event.
  return files;
}

getElement("choose-files").onclick = () => getElement("files").click();
getElement("choose-directory").onclick = () => getElement("directory").click();
getElement("files").onchange = ({ target }) => target.files.length && openFiles(takeChosenFiles(target));
getElement("directory").onchange = ({ target }) => {
  const entries = takeChosenFiles(target).map((file) => ({ path: file.webkitRelativePath, file }));
  openFiles(createZip(entries).then((zip) => [zip]));
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.className = "dragging";
};
document.ondragleave = () => {
  document.body.className = "";
};
document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.className = "";
  getElement("case-id-dialog").close();
  openFiles(readDroppedFiles(event.dataTransfer));
};
getElement("api-key").onchange = () => {
  loadCovariateFields().catch(() => {}); // An upload reports an invalid key.
  if (upload?.needsKey) openFiles(upload.files);
  else showMessage("");
};
getElement("covariates").onsubmit = (event) => event.preventDefault();
getElement("close-study").onclick = closeUpload;
getElement("edit-case-id").onclick = () => {
  getElement("corrected-case-id").value = upload.caseId;
  getElement("case-id-message").textContent = "";
  getElement("case-id-dialog").showModal();
};
getElement("case-id-form").onsubmit = correctCaseId;
getElement("cancel-case-id").onclick = () => getElement("case-id-dialog").close();

loadCovariateFields().catch((error) => (error.status === 401 ? (getElement("api-key-label").hidden = false) : showError(error)));
pollServedModel();
setInterval(() => document.hidden || pollServedModel(), MODEL_POLL_INTERVAL_MS);
