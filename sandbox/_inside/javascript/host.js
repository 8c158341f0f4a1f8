// Hosts TypeScript and JavaScript tools inside the sandbox. `_inside/tools.py` answers the same requests.

const { AsyncLocalStorage } = await native("node:async_hooks");
const { gunzipSync } = await native("node:zlib");

const current = new AsyncLocalStorage(); // the request on whose behalf code runs
const requests = new Map();
const questions = new Map();
const tools = new Map(); // by their module's number and their name
const pending = new Map();
const session = { entries: [], hasUI: false, model: undefined };
let counter = 0;

function send(message) {
  const line = Buffer.from(`${JSON.stringify(message, (_, value) => (typeof value === "bigint" ? `${value}` : value))}\n`);
  for (let sent = 0; sent < line.length; ) sent += fs.writeSync(4, line, sent);
}

function tell(method, details, ask = null) {
  send({ ask, method, arguments: details, call: current.getStore()?.token });
}

// Undefined if `signal` or the call's own is aborted first.
async function ask(method, details, signal) {
  const signals = [signal, current.getStore()?.controller.signal].filter(Boolean);
  if (signals.some((each) => each.aborted)) return undefined;
  const number = ++counter;
  const cancel = () => tell("cancel", {}, number);
  for (const each of signals) each.addEventListener("abort", cancel);
  tell(method, details, number);
  const answer = await new Promise((resolve) => questions.set(number, resolve));
  for (const each of signals) each.removeEventListener("abort", cancel);
  if (answer.error && answer.error !== "cancelled") throw Object.assign(new Error(answer.message), { answer });
  return answer.result ?? undefined;
}

const ui = partly("pi.ui", {
  confirm: async (title, message = "") => (await ask("confirm", { title, message })) === true,
  select: (title, options) => ask("select", { title, options }),
  input: (title, placeholder = "") => ask("input", { title, placeholder }),
  notify: (message, level = "info") => void ask("notify", { message, level }).catch(() => {}),
  setStatus() {},
});

const logAt = (level) => (message, context) =>
  tell("log", { level, message: context === undefined ? `${message}` : `${message} ${JSON.stringify(context)}` });

const pi = partly("pi", {
  cwd: "",
  ui,
  pi: partly("pi.pi", ofXcsh),
  logger: partly("pi.logger", { debug: logAt(10), info: logAt(20), warn: logAt(30), error: logAt(40) }),
  get hasUI() {
    return session.hasUI;
  },
  get typebox() {
    return supplied("@sinclair/typebox");
  },
  get zod() {
    return supplied("zod");
  },
  async exec(command, args = [], { signal, cwd, timeout } = {}) {
    const done = await ask("exec", { command: [command, ...args], cwd, timeout: timeout ? timeout / 1000 : null }, signal);
    const { stdout = "", stderr = "", exit_code: code = 137, killed = true } = done ?? {};
    return { stdout, stderr, code, killed };
  },
  pushPendingAction(action) {
    pending.set(++counter, action);
    tell("pending", { number: counter, label: `${action.label}` });
  },
});

// Details that are no object travel inside one.
const wrapped = (value) => (value?.constructor === Object ? value : value == null ? {} : { $value: value });
const unwrapped = (details) => ("$value" in details ? details.$value : details);

function entriesOf({ call_id: id, tool: name, arguments: given, details, is_error: isError }) {
  const asked = { role: "assistant", content: [{ type: "toolCall", id, name, arguments: given }] };
  const result = { role: "toolResult", toolCallId: id, toolName: name, content: [], isError };
  return [asked, isError ? result : { ...result, details: unwrapped(details) }].map((message) => ({
    type: "message",
    id: `${id}-${message.role}`,
    message,
  }));
}

function contextFor({ has_ui: hasUI, model, is_new_history: isNew, history, secrets }) {
  Object.assign(session, { hasUI, model: model ? { id: model, name: model } : undefined });
  if (isNew) session.entries = [];
  for (const call of history) session.entries.push(...entriesOf(call));
  const entries = () => [...session.entries];
  const sessionManager = partly("ctx.sessionManager", { getBranch: entries, getEntries: entries, getCwd: () => pi.cwd });
  return partly("ctx", { sessionManager, secrets, model: session.model, settings: undefined, abort: () => tell("abort", {}) });
}

function content(result) {
  if (typeof result === "string") return { content: result };
  const blocks = (result?.content ?? []).map(({ type, text, data, mimeType }) =>
    type === "image" ? { type, data, mime_type: mimeType } : { type, text },
  );
  return { content: blocks, details: wrapped(result?.details) };
}

const outcome = (result) => ({ ...content(result), is_error: result?.isError === true });
const isZod = (schema) => typeof schema?.safeParse === "function";

function schemaOf(parameters = { type: "object", properties: {} }) {
  return isZod(parameters) ? pi.zod.toJSONSchema(parameters, { io: "input", unrepresentable: "any" }) : parameters;
}

// The host has checked all but zod's own refinements, and the patterns that cannot be matched in linear time.
function parsed(schema, value, place = "arguments") {
  const refuse = (message) => {
    throw Object.assign(new Error(), { answer: { error: "invalid_arguments", message } });
  };
  if (isZod(schema)) {
    const { data, error } = schema.safeParse(value);
    return error ? refuse(pi.zod.prettifyError(error)) : data;
  }
  if (typeof value === "string" && schema?.pattern && !new RegExp(schema.pattern).test(value)) {
    refuse(`${place} does not match ${schema.pattern}.`);
  }
  for (const [key, each] of schema && value && typeof value === "object" ? Object.entries(value) : []) {
    parsed(Array.isArray(value) ? schema.items : schema.properties?.[key], each, key);
  }
  return value;
}

function toolNamed(key) {
  if (!tools.has(key)) throw new Error("Its module no longer makes this tool.");
  return tools.get(key);
}

const plain = (text) => text;
const theme = partly("theme", {
  ...Object.fromEntries(["bold", "italic", "underline", "strikethrough", "inverse"].map((name) => [name, plain])),
  ...Object.fromEntries(["fg", "bg"].map((name) => [name, (_, text) => text])),
});

const methods = {
  open({ cwd, libraries }) {
    librarySources = JSON.parse(gunzipSync(Buffer.from(libraries, "base64")));
    process.chdir((pi.cwd = process.env.PWD = cwd));
  },

  async load({ module, path, files }) {
    const exports = await loadFile(files ? paths.join(lend(files), path) : path);
    const factory = exports.default ?? exports;
    if (typeof factory !== "function") return null;
    return [await factory(pi)].flat().map((tool) => {
      if (typeof tool?.execute !== "function") throw new Error("Its factory must give a tool with `execute`, or a list.");
      const { name, label = "", description = "", secrets = [] } = tool;
      const hooks = { on_session: tool.onSession, render_call: tool.renderCall, render_result: tool.renderResult };
      if (!tools.has(`${module} ${name}`)) tools.set(`${module} ${name}`, tool);
      return {
        ...{ name, label, description, secrets, hidden: Boolean(tool.hidden), read_only: tool.readOnly === true },
        parameters: schemaOf(tool.parameters),
        hooks: Object.keys(hooks).filter((each) => typeof hooks[each] === "function"),
      };
    });
  },

  async call({ tool: key, call_id: callId, params, context }, { id, controller }) {
    const [tool, ctx] = [toolNamed(key), contextFor(context)];
    const onUpdate = (partial) => void (context.has_listener && send({ id, part: content(partial) }));
    return outcome(await tool.execute(callId, parsed(tool.parameters, params), onUpdate, ctx, controller.signal));
  },

  async event({ tool: key, reason, data, context }) {
    await toolNamed(key).onSession({ ...data, reason }, contextFor(context));
  },

  async settle({ number, applies, reason }) {
    const action = pending.get(number);
    pending.delete(number);
    const result = await (applies ? action.apply(reason) : action.reject?.(reason));
    return result == null ? null : outcome(result);
  },

  render({ tool: key, arguments: given, result, options }) {
    const { expanded, is_partial: isPartial, spinner_frame: frame } = options;
    const shown = { expanded, isPartial, spinnerFrame: isPartial ? frame % 10 : undefined };
    // xcsh has passed a call's renderer the theme second, and later the options.
    const either = new Proxy(shown, { get: (_, name) => (name in shown ? shown : theme)[name] });
    const details = result && !result.is_error && Object.keys(result.details).length ? unwrapped(result.details) : undefined;
    try {
      const made = result
        ? toolNamed(key).renderResult({ content: result.content, details, isError: result.is_error }, shown, theme, given)
        : toolNamed(key).renderCall(given, either, theme);
      return made == null || typeof made === "string" ? made : made.render(80).join("\n");
    } catch (error) {
      if (error instanceof Unavailable) return null;
      throw error;
    }
  },
};

async function answer({ id, method, arguments: given }) {
  const request = { id, token: given.token, controller: new AbortController(), owner: ownerOf(given) };
  const thrownInACallback = new Promise((_, reject) => (request.fail = reject));
  requests.set(id, request);
  try {
    const work = current.run(request, async () => methods[method](given, request));
    send({ id, result: await Promise.race([work, thrownInACallback]) });
  } catch (error) {
    send({ error: "tool_failed", message: String(error), ...error?.answer, id, ask: undefined });
  }
  requests.delete(id);
}

function ownerOf({ tool, path }) {
  if (tool) return `The tool ${tool.slice(tool.indexOf(" ") + 1)}`;
  return path ? `The module ${path}` : "A tool";
}

// All tools share this process, so an error in one's timer or listener must not end it under another's call.
function onUncaught(error) {
  const request = current.getStore();
  if (request && requests.get(request.id) === request) {
    request.fail(error);
    request.controller.abort();
  } else {
    reportStray("threw after its call had ended", error);
  }
}

function reportStray(what, error) {
  const message = `${current.getStore()?.owner ?? "A tool"} ${what}: ${error}`;
  tell("stray", { message });
  pi.logger.error(`${message}\n${error?.stack ?? ""}`);
}

function hear(message) {
  if (message.method) answer(message);
  else if (message.cancel) requests.get(message.id)?.controller.abort();
  else {
    questions.get(message.ask)?.(message);
    questions.delete(message.ask);
  }
}

if (!process.versions.bun && Number.parseInt(process.versions.node) < 20) process.exit(86);
delete process.env.SANDBOX_PROGRAM;
process.title = "sandbox-tools"; // or `pkill node` would end it
process.on("uncaughtException", onUncaught);
process.on("unhandledRejection", (error) => reportStray("left a rejection unhandled", error));
const input = globalThis.Bun?.file(3).stream() ?? new (await native("node:net")).Socket({ fd: 3, writable: false });
let pieces = [];
for await (let data of input) {
  for (let end; (end = data.indexOf(10)) >= 0; [pieces, data] = [[], data.subarray(end + 1)]) {
    hear(JSON.parse(Buffer.concat([...pieces, data.subarray(0, end)])));
  }
  pieces.push(data);
}
process.exit(0);
