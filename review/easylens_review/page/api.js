// HTTP client for the review API. Paths are relative, so they include the access token of the page's URL.

async function sendRequest(path, options) {
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new Error("The review server is not running. Restart it and open its new URL.");
  }
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

export const getJson = async (path) => (await sendRequest(path)).json();

export async function getPixelValues(path) {
  const response = await sendRequest(path);
  const ArrayType = { int16: Int16Array, float32: Float32Array }[response.headers.get("Value-Type")];
  return new ArrayType(await response.arrayBuffer());
}

export async function postJson(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}
