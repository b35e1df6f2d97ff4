// Sends the requests of the server's pages. A key is read for each request, and is never stored.

// Returns a function like fetch that sends the key from `getKey`. Unless the status is 2xx, that function throws an
// Error with the server's `detail` as its message and with the property `status`.
function createRequestSender(getKey) {
  return async (path, options = {}) => {
    const key = getKey().trim();
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const detail = await response.json().then((body) => body.detail, () => response.statusText);
    throw Object.assign(new Error(detail), { status: response.status });
  };
}

function createJsonOptions(method, body) {
  return { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
}

async function downloadResponse(response, filename) {
  createElement("a", { href: URL.createObjectURL(await response.blob()), download: filename }).click();
}
