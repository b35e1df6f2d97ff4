// Draws each ranking. leaderboard_page.py computes every score and statistical test, and defines PAGE_DATA.
const PAGE_DATA = JSON.parse(document.getElementById("page-data").textContent);
const METRIC_LABELS = new Map(PAGE_DATA.metrics);
const INITIAL_ROW_LIMIT = 100;
const MAX_RUN_NAMES_IN_TITLE = 6;
const MISSING_VALUE = "–";
const MUTED_COLOR = "#9aa3b0";
const DIAGONAL_SERIES = { points: [[0, 0], [1, 1]], isLine: true, isDashed: true, color: MUTED_COLOR };
const UNIT_RANGES = { xRange: [0, 1], yRange: [0, 1] };

function formatPercentage(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function formatMetric(metric, value) {
  if (value == null) return MISSING_VALUE;
  return PAGE_DATA.percentageMetrics.includes(metric) ? (100 * value).toFixed(1) : value.toFixed(3);
}

function formatInterval(interval) {
  return interval.map((bound) => formatMetric("accuracy", bound)).join("–");
}

// Formats `metric` with its interval, if `scores` has one.
function formatEstimate(metric, scores) {
  const interval = scores[`${metric}_interval`]?.map((bound) => formatMetric(metric, bound));
  return formatMetric(metric, scores[metric]) + (interval ? ` (${interval.join("–")})` : "");
}

// Returns the content of a ranking's cell: `metric`, and below it the interval, if `scores` has one.
function createEstimateCell(metric, scores) {
  const interval = scores[`${metric}_interval`]?.map((bound) => formatMetric(metric, bound));
  return [formatMetric(metric, scores[metric]), interval && createElement("small", {}, `(${interval.join("–")})`)];
}

// Returns an array of rows for each distinct model, in the order of `rows`.
function groupByModel(rows) {
  return [...Map.groupBy(rows, (row) => row.modelKey).values()];
}

function formatCost(value) {
  return value == null ? MISSING_VALUE : value.toFixed(value < 10 ? 1 : 0);
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : `${noun.replace(/y$/, "ie")}s`}`;
}

function describeCosts(row) {
  const costs = [[row.latency_ms, "ms per image"], [row.size_mb, "MB"], [row.training_seconds, "s to train"]];
  const recordedCosts = costs.filter(([value]) => value != null);
  return `${recordedCosts.map(([value, unit]) => `${formatCost(value)} ${unit}`).join(", ")}.`;
}

// Returns nothing to draw if `text` is empty.
function createParagraph(text, className = false) {
  return text && createElement("p", { class: className }, text);
}

function createSummaryCards(ranking) {
  const [leader, ...otherRows] = groupByModel(ranking.rows).map(([row]) => row);
  const tieCount = otherRows.filter((row) => row.to_leader.tied).length;
  const fastestTie = ranking.rows.find((row) => row.cheapest_tie);
  const [weakestClass, weakestScores] = Object.entries(leader.validation.by_class)
    .toSorted(([, a], [, b]) => a.recall - b.recall)[0];
  const createCard = (title, value, ...lines) => createElement("div", {},
    createParagraph(title, "muted"), createElement("b", {}, value), lines.map((line) => createParagraph(line)));
  const { test } = leader;
  const subgroupCards = leader.subgroupNames.validation.map(([attribute]) => {
    const { worst, subgroups } = leader.validation.by_subgroup[attribute];
    return worst !== null && createCard(`The leader's worst subgroup by ${attribute}`, worst,
      `Validation ${METRIC_LABELS.get(ranking.primaryMetric)} ${formatEstimate(ranking.primaryMetric, subgroups[worst])}, `
        + `on ${formatCount(subgroups[worst].images, "case")}.`);
  });
  return createElement("div", { class: "cards" },
    createCard("Leader on validation", leader.label,
      test && `Test ${METRIC_LABELS.get(ranking.primaryMetric)} ${formatEstimate(ranking.primaryMetric, test)}.`,
      leader.binaryText && `Test ${leader.binaryText}.`,
      describeCosts(leader)),
    createCard("Tied with the leader", `${tieCount} of ${formatCount(otherRows.length, "other model")}`,
      `A tie is not significantly different on validation, by a paired test over ${ranking.samplingUnit}.`),
    fastestTie && createCard("Fastest of the leader and its ties", fastestTie.label, describeCosts(fastestTie)),
    createCard("The leader's weakest class", weakestClass,
      `Validation recall is ${formatPercentage(weakestScores.recall)}, on ${formatCount(weakestScores.images, "case")}.`),
    subgroupCards);
}

// `columns` holds a [title, scores] pair for each column.
function createMetricsTable(columns) {
  const createRow = (label, formatCell) => [label, ...columns.map(([, scores]) => formatCell(scores))];
  return createTable(["", ...columns.map(([title]) => title)], [
    createRow("cases", (scores) => scores.images),
    ...PAGE_DATA.metrics.map(([metric, label]) => createRow(label, (scores) => formatMetric(metric, scores[metric]))),
    createRow("accuracy, bootstrap interval", (scores) => formatInterval(scores.accuracy_interval)),
    createRow("accuracy, Wilson interval", (scores) => formatInterval(scores.wilson_interval)),
  ], "metrics");
}

function createClassTable(scores) {
  const rows = Object.entries(scores.by_class).map(([className, classScores]) => [
    className,
    classScores.images,
    ...PAGE_DATA.classMetrics.map(([metric]) => formatEstimate(metric, classScores)),
  ]);
  return createTable(["", "cases", ...PAGE_DATA.classMetrics.map(([, label]) => label)], rows);
}

// Returns a figure for each attribute, with every metric of each subgroup in `subset`.
// For a `className`, it has the metrics of that class.
function createSubgroupFigures(row, subset, className) {
  const metrics = className === null ? PAGE_DATA.metrics : PAGE_DATA.classMetrics;
  return row.subgroupNames[subset].map(([attribute, names]) => {
    const { worst, subgroups } = row[subset].by_subgroup[attribute];
    const rows = names.map((name) => {
      const scores = className === null ? subgroups[name] : subgroups[name].by_class[className];
      return [
        [name, name === worst && [" ", createElement("span", { class: "tag" }, "worst")]],
        scores.images,
        ...metrics.map(([metric]) => createEstimateCell(metric, scores)),
      ];
    });
    const { name: mergedName, note } = PAGE_DATA.mergedSubgroup;
    const caption = `Shows ${subset} scores${className === null ? "" : ` of ${className}`}, by ${row.scored_by}.`;
    return createFigure(`By ${attribute}`, names.includes(mergedName) ? `${caption} ${note}` : caption,
      createTable(["", "cases", ...metrics.map(([, label]) => label)], rows, "subgroups"));
  });
}

// `matrix` is [true class][predicted class]. A cell's opacity grows with its fraction of the true class.
function createConfusionTable(classes, matrix) {
  const rows = matrix.map((counts, trueIndex) => {
    const total = Math.max(counts.reduce((a, b) => a + b), 1);
    const cells = counts.map((count, predictedIndex) => {
      const rgb = trueIndex === predictedIndex ? "0 114 178" : "213 94 0";
      return createElement("td", { style: `background: rgb(${rgb} / ${0.55 * Math.sqrt(count / total)})` }, count);
    });
    return [classes[trueIndex], ...cells];
  });
  return createTable(["true \\ predicted", ...classes], rows, "confusion");
}

// Splits `points` of [x, y1, y2] into a solid line for y1 and a dashed line for y2.
function createLinePair(name, points, color) {
  return [
    { name, color, isLine: true, points: points.map(([x, y]) => [x, y]) },
    { color, isLine: true, isDashed: true, points: points.map(([x, , y]) => [x, y]) },
  ];
}

function createRowCharts(ranking, row, details, subset) {
  const curves = details[subset];
  const getClassColor = (className) => getColor(ranking.classes.indexOf(className));
  const rocSeries = curves.roc.map(([name, points]) => ({ name, points, isLine: true, color: getClassColor(name) }));
  const reliabilitySeries = curves.reliability.map(([confidence, accuracy, caseCount]) => ({
    color: getColor(0),
    radius: 1.5 + 8 * Math.sqrt(caseCount / row[subset].images),
    points: [[confidence, accuracy, formatCount(caseCount, "case")]],
  }));
  const thresholdSeries = curves.thresholds.flatMap(([name, points]) => createLinePair(name, points, getClassColor(name)));
  const lossSeries = details.learningCurves.flatMap(([name, points], index) => createLinePair(name, points, getColor(index)));
  return createElement("div", { class: "grid" },
    createFigure("Confusion matrix", "", createConfusionTable(ranking.classes, curves.confusion)),
    createFigure("ROC", "Each class against the rest.",
      createChart([DIAGONAL_SERIES, ...rocSeries], { xLabel: "false positive rate", yLabel: "true positive rate", ...UNIT_RANGES })),
    createFigure("Reliability", "A calibrated model follows the diagonal. A larger dot has more cases.",
      createChart([DIAGONAL_SERIES, ...reliabilitySeries], { xLabel: "top probability", yLabel: "accuracy", ...UNIT_RANGES })),
    createFigure("Threshold sensitivity",
      "Recall (solid) and specificity (dashed) if a class were predicted whenever its probability reaches the threshold.",
      createChart(thresholdSeries, { xLabel: "threshold", yLabel: "recall, specificity", xRange: [0, 1] })),
    lossSeries.length > 0 && createFigure("Learning curves", "Training loss (solid) and held-out log loss (dashed) of the first fold.",
      createChart(lossSeries, { xLabel: "epoch", yLabel: "loss", yRange: [0] })),
    row.kind !== "baseline" && createFigure("Fusion weights", "Each member's weight in this row.",
      createBarChart(Object.entries(row.members), formatPercentage)));
}

// Each point of `embedding` is [x, y, class index, whether the winner misclassifies it].
function createEmbeddingChart(classes, { embedding, winner }) {
  const selectPoints = (predicate) => embedding.filter(predicate).map(([x, y]) => [x, y]);
  const classSeries = classes.map((name, classIndex) =>
    ({ name, color: getColor(classIndex), radius: 1.8, points: selectPoints(([, , label]) => label === classIndex) }));
  const errorPoints = selectPoints(([, , , isError]) => isError);
  const errorSeries = { name: `misclassified by ${winner}`, color: "#000", isHollow: true, radius: 3.5, points: errorPoints };
  return createChart([...classSeries, errorSeries], {});
}

function createErrorFigure(error) {
  const description = `labeled ${error.label}, predicted ${error.decision} (${formatPercentage(error.probability)})`;
  return createElement("figure", {},
    createElement("img", { src: `data:image/jpeg;base64,${error.jpeg}`, alt: "" }),
    createParagraph(`Row ${error.row} of split.parquet: ${description}`));
}

function createRunCharts(ranking, runName, insights) {
  const { memberContributions, parameterImportances, worstErrors } = insights;
  return [
    createElement("h3", {}, `Run ${runName}: validation analysis`),
    createElement("div", { class: "grid" },
      memberContributions.length > 0 && createFigure("Member contributions",
        "The increase in a greedy fusion's log loss when the member is removed.",
        createBarChart(memberContributions, (value) => value.toFixed(4))),
      createFigure("t-SNE", "Each dot is a case. Cases are close if the members predict them similarly.",
        createEmbeddingChart(ranking.classes, insights)),
      parameterImportances.map(([studyName, importances]) => createFigure(`Hyperparameter importance: ${studyName}`,
        "Estimated from Optuna's trials.", createBarChart(importances, formatPercentage)))),
    worstErrors.length > 0 && [
      createElement("h3", {}, `The most confident errors of ${insights.winner}, at most one per group`),
      createElement("div", { class: "scans" }, worstErrors.map(createErrorFigure)),
    ],
  ];
}

// Returns [dotted key, first value, second value] for each difference between two Maps of settings.
function listDifferingSettings(first, second) {
  function isListed(key) {
    const segments = key.split(".");
    const weightKey = `members.${segments[1]}.share`;
    const isInBothRows = first.has(weightKey) && second.has(weightKey);
    return segments[0] !== "members" || isInBothRows || PAGE_DATA.memberSummaryKeys.includes(segments.at(-1));
  }
  return [...new Set([...first.keys(), ...second.keys()])]
    .filter((key) => first.get(key) !== second.get(key) && isListed(key))
    .map((key) => [key, first.get(key) ?? MISSING_VALUE, second.get(key) ?? MISSING_VALUE]);
}

// One ranking's section of the page. Every control calls `setState`, which draws the section's content again.
class RankingView {
  constructor(ranking) {
    this.ranking = ranking;
    this.leader = ranking.rows[0];
    this.rowDetails = new Map(ranking.rowDetails);
    this.pairedTests = new Map(ranking.pairedTests);
    this.runInsights = new Map(ranking.runInsights);
    this.state = {
      subset: "validation",
      aggregation: "", // "patient" for per-patient scores
      classIndex: "", // of the class whose metrics the table shows; empty for the overall metrics
      filterText: "",
      rowKind: "",
      sort: null, // { heading, direction }, where direction is 1 or -1
      selectedRow: this.leader,
      comparedRows: [],
      expandedModelKeys: new Set(),
      rowLimit: INITIAL_ROW_LIMIT,
    };
    this.tableContainer = createElement("div");
    this.comparisonContainer = createElement("div", { class: "comparison" });
    this.detailsContainer = createElement("div", { class: "details", tabindex: "-1" });
  }

  createSection() {
    const { ranking, leader } = this;
    const runNames = ranking.runs.length > MAX_RUN_NAMES_IN_TITLE
      ? formatCount(ranking.runs.length, "run")
      : ranking.runs.join(", ");
    this.renderContent();
    return createElement("section", {},
      createElement("h2", {}, `${runNames}: ranked by validation ${leader.objective.replace("_", " ")}`),
      createSummaryCards(ranking),
      createParagraph(`The test set has ${formatCount(leader.test.images, leader.scored_by)} in `
        + `${formatCount(leader.test.groups, "group")}, and has been scored ${formatCount(leader.times_scored, "time")}. `
        + "Select a model by its validation score, and report its test score. Selecting by test scores makes them optimistic."),
      createParagraph(ranking.baselineText),
      ranking.caveats.map((caveat) => createParagraph(caveat, "caveat")),
      this.createControls(),
      this.tableContainer,
      createParagraph("Click a name to see its charts, check two rows to compare them, or click a heading to sort. "
        + "Rows are the same model if they have the same members, weights and predictions. "
        + `Parentheses hold 95% confidence intervals over ${ranking.samplingUnit}. ${ranking.friedmanText ?? ""}`, "muted"),
      this.comparisonContainer,
      this.detailsContainer);
  }

  setState(changes) {
    Object.assign(this.state, changes);
    this.renderContent();
  }

  showRowDetails(row) {
    this.setState({ selectedRow: row });
    this.detailsContainer.focus({ preventScroll: true });
    this.detailsContainer.scrollIntoView();
  }

  renderContent() {
    this.renderTable();
    setChildren(this.comparisonContainer, this.state.comparedRows.length === 2 && this.createComparison());
    setChildren(this.detailsContainer, this.createRowDetails(this.state.selectedRow));
  }

  getScores(row) {
    const scores = row[this.state.subset];
    return this.state.aggregation ? scores.by_patient : scores;
  }

  // Returns the class whose metrics are shown, or null for the overall metrics.
  getClassName() {
    const { classIndex } = this.state;
    return classIndex === "" ? null : this.ranking.classes[classIndex];
  }

  describeScores() {
    return `${this.state.subset} scores, by ${this.state.aggregation || this.leader.scored_by}`;
  }

  createControls() {
    const { ranking, leader } = this;
    // `options` holds a [value, text] pair for each option.
    const createSelect = (label, stateKey, options) => createElement("label", {}, `${label} `,
      createElement("select", { "aria-label": label, onchange: (event) => this.setState({ [stateKey]: event.target.value }) },
        options.map(([value, text]) => createElement("option", { value }, text))));
    return createElement("div", { class: "controls" },
      createElement("input", {
        type: "search",
        placeholder: "Filter by name or member",
        size: 26,
        "aria-label": "Filter",
        oninput: (event) => this.setState({ filterText: event.target.value }),
      }),
      createSelect("Rows", "rowKind", [["", "all"], ["tied", "ties"], ["member", "members"], ["fusion", "fusions"]]),
      createSelect("Scores", "subset", [["validation", "validation"], ["test", "test"]]),
      ranking.rows.every((row) => row.validation.by_patient && row.test.by_patient)
        && createSelect("By", "aggregation", [["", leader.scored_by], ["patient", "patient"]]),
      createSelect("Class", "classIndex", [["", "all"], ...ranking.classes.map((name, index) => [index, name])]));
  }

  toggleComparedRow(row, isChecked) {
    const otherRows = this.state.comparedRows.filter((other) => other !== row);
    this.setState({ comparedRows: isChecked ? [...otherRows, row].slice(-2) : otherRows });
    if (this.state.comparedRows.length === 2) this.comparisonContainer.scrollIntoView();
  }

  // Returns the button that shows or hides the other rows in `modelRows`, which are all one model.
  createExpandButton(modelRows) {
    const { expandedModelKeys } = this.state;
    const [{ modelKey }, ...otherRows] = modelRows;
    const isExpanded = expandedModelKeys.has(modelKey);
    const onclick = () => this.setState({ expandedModelKeys: expandedModelKeys.symmetricDifference(new Set([modelKey])) });
    const title = otherRows.map((row) => row.label).join(", ");
    return createElement("button", { class: "text-button expand", "aria-expanded": String(isExpanded), title, onclick },
      `same model: ${formatCount(otherRows.length, "more row")}`);
  }

  createNameCell(row, modelRows) {
    const { comparedRows } = this.state;
    const toggleComparison = (event) => this.toggleComparedRow(row, event.target.checked);
    const tags = [
      row.winner && "winner",
      row.cheapest_tie && "fastest tie",
      !row.within_limits && "violates limits",
      row.warnings?.length > 0 && "warning",
      row.kind === "baseline" && "baseline",
    ];
    const checkbox = createElement("input",
      { type: "checkbox", "aria-label": `compare ${row.label}`, checked: comparedRows.includes(row), onchange: toggleComparison });
    const button = createElement("button", { class: "text-button name", onclick: () => this.showRowDetails(row) },
      this.ranking.runs.length > 1 ? row.label : row.name);
    const isFirstOfModel = row === modelRows[0];
    return createElement("div", { class: isFirstOfModel ? "row-name" : "row-name indented" }, checkbox,
      createElement("span", {}, button, tags.map((tag) => tag && [" ", createElement("span", { class: "tag" }, tag)]),
        isFirstOfModel && modelRows.length > 1 && this.createExpandButton(modelRows)));
  }

  createVersusLeaderCell(row) {
    if (row === this.leader) return "leader";
    const { tied, loss } = row.to_leader;
    const direction = loss > 0 ? "worse" : "better";
    return createElement("span", { title: row.differenceText }, tied ? "tie" : direction);
  }

  // Returns a column for each attribute, with the primary metric and the name of each row's worst subgroup.
  listWorstSubgroupColumns() {
    const { primaryMetric, rows } = this.ranking;
    const { subset } = this.state;
    const attributes = new Set(rows.flatMap((row) => row.subgroupNames[subset].map(([attribute]) => attribute)));
    return [...attributes].map((attribute) => {
      const getWorst = (row) => row[subset].by_subgroup[attribute]?.worst;
      const getValue = (row) => getWorst(row) && row[subset].by_subgroup[attribute].subgroups[getWorst(row)][primaryMetric];
      return {
        heading: `${METRIC_LABELS.get(primaryMetric)}, worst ${attribute}`,
        getSortKey: getValue,
        createCell: (row) => [formatMetric(primaryMetric, getValue(row)), createElement("small", {}, getWorst(row) ?? "")],
      };
    });
  }

  // Returns the table's columns, each with a `heading`, `getSortKey(row)` and `createCell(row, modelRows)`.
  // The scores that rank the rows come first, so that they are visible on a narrow screen.
  listColumns() {
    const className = this.getClassName();
    const getShownScores = (row) => (className === null ? this.getScores(row) : this.getScores(row).by_class[className]);
    const leadingMetrics = [this.ranking.primaryMetric, this.leader.objective];
    const getPriority = ([metric]) => leadingMetrics.lastIndexOf(metric);
    const metrics = className === null
      ? PAGE_DATA.metrics.toSorted((a, b) => getPriority(b) - getPriority(a))
      : PAGE_DATA.classMetrics;
    const metricColumns = metrics.map(([metric, heading]) => ({
      heading,
      getSortKey: (row) => getShownScores(row)[metric],
      createCell: (row) => createEstimateCell(metric, getShownScores(row)),
    }));
    const costColumns = [["latency ms", "latency_ms"], ["size MB", "size_mb"], ["training s", "training_seconds"]]
      .map(([heading, field]) => ({ heading, getSortKey: (row) => row[field], createCell: (row) => formatCost(row[field]) }));
    const leadingCount = className === null ? new Set(leadingMetrics).size : metricColumns.length;
    return [
      { heading: "name", getSortKey: (row) => row.label, createCell: (row, modelRows) => this.createNameCell(row, modelRows) },
      ...metricColumns.slice(0, leadingCount),
      {
        heading: "validation versus leader",
        getSortKey: (row) => row.to_leader.loss,
        createCell: (row) => this.createVersusLeaderCell(row),
      },
      ...(className === null && !this.state.aggregation ? this.listWorstSubgroupColumns() : []),
      ...metricColumns.slice(leadingCount),
      ...costColumns,
    ];
  }

  // Returns the rows that pass the filters, grouped by model. With a `sortColumn`, the models are sorted by
  // their best rows. Missing values sort last.
  selectModels(sortColumn) {
    const { filterText, rowKind, sort } = this.state;
    const matchesText = (row) => `${row.label} ${Object.keys(row.members)}`.toLowerCase().includes(filterText.toLowerCase());
    const matchesKind = (row) => (rowKind === "tied" ? row.to_leader.tied : !rowKind || row.kind === rowKind);
    const models = groupByModel(this.ranking.rows.filter((row) => matchesText(row) && matchesKind(row)));
    if (!sortColumn) return models;
    return models.sort(([firstRow], [secondRow]) => {
      const [first, second] = [firstRow, secondRow].map(sortColumn.getSortKey);
      return (first == null) - (second == null) || sort.direction * ((first > second) - (first < second));
    });
  }

  createSortButton(heading) {
    const { sort } = this.state;
    const direction = sort?.heading === heading ? sort.direction : 0;
    const arrow = direction > 0 ? " ▲" : " ▼";
    const onclick = () => this.setState({ sort: { heading, direction: -direction || 1 } });
    return createElement("button", { class: "text-button", onclick }, direction ? heading + arrow : heading);
  }

  renderTable() {
    const { sort, rowLimit, selectedRow, expandedModelKeys } = this.state;
    const columns = this.listColumns();
    const models = this.selectModels(columns.find((column) => column.heading === sort?.heading));
    const rowsByModelKey = new Map(models.map((modelRows) => [modelRows[0].modelKey, modelRows]));
    const rows = models.flatMap((modelRows) => (expandedModelKeys.has(modelRows[0].modelKey) ? modelRows : [modelRows[0]]));
    const table = createTable(
      columns.map((column) => this.createSortButton(column.heading)),
      rows.slice(0, rowLimit).map((row) => columns.map((column) => column.createCell(row, rowsByModelKey.get(row.modelKey)))),
      "ranking");
    table.querySelectorAll("tbody tr").forEach((element, index) => {
      if (rows[index] === selectedRow) element.className = "selected";
      else if (rows[index].to_leader.tied) element.className = "tied";
    });
    const showMoreButton = rows.length > rowLimit
      && createElement("button", { onclick: () => this.setState({ rowLimit: 5 * rowLimit }) }, `Show more of the ${rows.length} rows`);
    const scrollLeft = this.tableContainer.querySelector(".scroll")?.scrollLeft ?? 0;
    const caption = createParagraph(`The table shows ${this.describeScores()}.`, "muted table-caption");
    setChildren(this.tableContainer, caption, table, showMoreButton);
    table.scrollLeft = scrollLeft;
  }

  createBackButton() {
    const onclick = () => this.tableContainer.scrollIntoView();
    return createElement("button", { class: "text-button back", onclick }, "↑ Back to the table");
  }

  createComparison() {
    // The keys of `pairedTests` list the two rows in the ranking's order.
    const rows = this.ranking.rows.filter((row) => this.state.comparedRows.includes(row));
    const labels = rows.map((row) => row.label);
    const testTexts = this.pairedTests.get(labels.join(" "));
    const settings = labels.map((label) => new Map(this.rowDetails.get(label)?.settings));
    const createColumn = (caption, table) => createElement("div", { class: "scroll" }, createParagraph(caption, "muted"), table);
    return [
      createElement("h3", {}, `${labels[0]} versus ${labels[1]}`, this.createBackButton()),
      testTexts
        ? [createParagraph("Tests on validation data:", "muted"), testTexts.map((text) => createParagraph(text))]
        : createParagraph("This page has tests and settings only for the best rows. "
          + `Run: tumorboard leaderboard --row ${labels.join(" --row ")}`),
      createElement("div", { class: "columns" },
        createColumn(this.describeScores(), createMetricsTable(rows.map((row) => [row.label, this.getScores(row)]))),
        testTexts && createColumn("settings that differ", createTable(["", ...labels], listDifferingSettings(...settings), "settings"))),
    ];
  }

  createLatencyFigure() {
    const { primaryMetric } = this.ranking;
    const timedRows = this.ranking.rows.filter((row) => row.latency_ms != null);
    const createSeries = (name, color, predicate) => ({
      name,
      color,
      points: timedRows.filter(predicate).map((row) => [row.latency_ms, 100 * this.getScores(row)[primaryMetric], row.label]),
    });
    const chart = createChart([
      createSeries("others", MUTED_COLOR, (row) => !row.to_leader.tied),
      createSeries("ties", getColor(2), (row) => row.to_leader.tied && row !== this.leader),
      createSeries("leader", getColor(1), (row) => row === this.leader),
    ], { xLabel: "latency, ms per image", yLabel: `${METRIC_LABELS.get(primaryMetric)}, %`, xRange: [0] });
    return createFigure("Accuracy versus latency", `Shows ${this.describeScores()}. Hover over a dot for its name.`, chart);
  }

  createRowDetails(row) {
    const { ranking, leader, state } = this;
    const details = this.rowDetails.get(row.label);
    const insights = this.runInsights.get(row.run);
    return [
      createElement("h3", {}, row.label, this.createBackButton()),
      row !== leader && createParagraph(`Compared with the leader on validation, this row is ${row.differenceText}; `
        + `p = ${row.to_leader.p_value.toFixed(3)}, corrected for multiple comparisons.`),
      row.warnings?.length > 0 && createParagraph(row.warnings.join(" "), "caveat"),
      row.covariates.length > 0 && createParagraph(`Beside the images, it reads ${row.covariates.join(", ")}.`),
      row.binaryText && createParagraph(`Test ${row.binaryText}.`),
      row.reviewText && createParagraph(`On the test set, ${row.reviewText}`),
      createElement("div", { class: "grid pair" },
        this.createLatencyFigure(),
        createFigure("By class", `Shows ${this.describeScores()}.`, createClassTable(this.getScores(row)))),
      createSubgroupFigures(row, state.subset, this.getClassName()),
      createParagraph(details
        ? `The charts below show the ${state.subset} data, by ${leader.scored_by}.`
        : "This page has charts only for the best rows.", "muted"),
      details && createRowCharts(ranking, row, details, state.subset),
      insights && createRunCharts(ranking, row.run, insights),
    ];
  }
}

setChildren(document.querySelector("main"),
  PAGE_DATA.rankings.length > 1
    && createParagraph("These rankings use different data, splits or objectives, so they cannot be compared.", "caveat"),
  PAGE_DATA.rankings.map((ranking) => new RankingView(ranking).createSection()));
