// Calls to the server. The token goes only into a header, and is kept only as long as this tab.

const TIMEOUT_MILLISECONDS = 30000;

export const session = { token: sessionStorage.getItem("token"), isAdmin: false, tenant: null };

export class Problem extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(method, address, body) {
  const headers = { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json" };
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  let response;
  try {
    response = await fetch(address, { method, headers, signal, body: JSON.stringify(body), cache: "no-store" });
  } catch {
    throw new Problem("The server does not answer.");
  }
  if (!response.ok) {
    const answer = await response.json().catch(() => ({}));
    throw new Problem(answer.message ?? `The server answered with ${response.status}.`, response.status);
  }
  return response;
}

export function send(method, path, body) {
  return request(method, `v1/${session.isAdmin ? "admin" : "tenant"}/${path}`, body);
}

export async function get(path, query = {}) {
  return (await send("GET", `${path}?${new URLSearchParams(query)}`)).json();
}

export async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Problem("That is not a token.", 401);
  session.token = token;
  const caller = await (await request("GET", "v1/whoami")).json();
  Object.assign(session, { isAdmin: caller.is_admin, tenant: caller.tenant });
  sessionStorage.setItem("token", token);
}

export function signOut() {
  session.token = null;
  sessionStorage.removeItem("token");
}
