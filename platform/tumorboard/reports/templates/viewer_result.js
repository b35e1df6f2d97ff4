// The text of the viewer's side panel: the prediction, and why it is flagged.

// Formats `probability` as the PDF does, so that it never rounds to 0% or 100%.
function formatProbability(probability) {
  if (probability > 0.999) return ">99.9%";
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

function formatPredictedClass(prediction) {
  return `${prediction.label}, ${formatProbability(prediction.probabilities[prediction.label])}`;
}

// Returns the elements that show the result of `study` or, if it has none, of `slice`. Their height does not depend
// on the slice, so that the controls below them stay in place while the user scrolls.
function createResultSummary(study, slice, classColors) {
  const prediction = study.prediction ?? slice.prediction;
  const slices = study.series.flatMap((series) => series.slices);
  const scope = slices.length === 1 ? "this image" : study.prediction ? "the whole study" : `slice ${prediction.slice}`;
  const bars = [...classColors].map(([name, color]) => [
    createElement("span", { class: name === prediction.label && "predicted" }, name),
    createElement("div", {}, createElement("i", { style: `width: ${100 * prediction.probabilities[name]}%; background: ${color}` })),
    createElement("span", { class: name === prediction.label && "predicted" }, formatProbability(prediction.probabilities[name])),
  ]);
  const flaggedCount = slices.filter((other) => other.prediction.needs_review).length;
  return [
    createElement("h3", {}, `Prediction for ${scope}`),
    createElement(
      "div",
      { class: "verdict" },
      createElement("h2", {}, prediction.label),
      createElement("span", { class: `badge${prediction.needs_review ? " flagged" : ""}` }, prediction.needs_review ? "Needs review" : "No review flag"),
    ),
    createElement("div", { class: `probabilities${isUnfamiliar(prediction) ? " unfamiliar" : ""}` }, bars),
    study.threshold_text && createElement("p", { class: "muted" }, study.threshold_text),
    !study.prediction && createElement("p", { class: "muted" }, `Slices that need review: ${flaggedCount} of ${slices.length}.`),
  ];
}

function createReviewReasons(study, slice) {
  const prediction = study.prediction ?? slice.prediction;
  if (!prediction.needs_review) return createElement("p", { class: "muted" }, "A result without a flag can still be wrong.");
  const describeReason = (reason) => {
    const text = study.reason_texts[reason] ?? reason;
    return reason === "several_classes_plausible" ? `${text} Plausible: ${prediction.prediction_set.join(", ")}.` : text;
  };
  return [
    createElement("h3", {}, "Why it needs review"),
    createElement("ul", {}, prediction.review_reasons.map((reason) => createElement("li", {}, describeReason(reason)))),
  ];
}
