// Loads modules the same way on Node and Bun, and reads no settings beside them. It is joined to host.js.

const fs = await native("node:fs");
const paths = await native("node:path");
const { pathToFileURL } = await native("node:url");
const { createRequire, isBuiltin } = await native("node:module");

const SUFFIXES = [".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs", ".json"];
const AsyncFunction = (async () => {}).constructor;
let librarySources = {};
const libraries = new Map();
const modules = new Map(); // by path
const lentSources = new Map(); // their copies on disk could be changed by a command
const lentFolders = [];

// A value that stands for what only xcsh has. It can be passed around and extended, and fails when it is used.
class Unavailable extends Error {}
function unavailable(name) {
  const fail = () => {
    throw new Unavailable(`${name} is not available in this sandbox.`);
  };
  const get = (target, key) => (key === "prototype" ? target.prototype : key === "then" ? undefined : fail());
  return new Proxy(function () {}, { get, apply: fail, construct: fail });
}

function partly(name, known) {
  const isMissing = (key) => typeof key === "string" && key !== "then" && !(key in known);
  return new Proxy(known, { get: (_, key) => (isMissing(key) ? unavailable(`${name}.${key}`) : known[key]) });
}

function library(path) {
  const file = [path, `${path}.js`, `${path}/index.js`, `${path}/index.cjs`].find((each) => each in librarySources);
  if (!file) return undefined;
  if (!libraries.has(file)) {
    const module = { exports: {} };
    const require = (name) =>
      name.startsWith(".") ? library(paths.join(file, "..", name)) : createRequire("/")(name);
    libraries.set(file, module);
    new Function("module", "exports", "require", "__filename", "__dirname", librarySources[file])(
      ...[module, module.exports, require, file, paths.dirname(file)],
    );
  }
  return libraries.get(file).exports;
}

class Text {
  constructor(text = "") {
    this.text = text;
  }
  setText(text) {
    this.text = text;
  }
  render() {
    return [this.text];
  }
}

const ofXcsh = {
  __esModule: true,
  Text,
  StringEnum: (values, options) => supplied("@sinclair/typebox").Type.Unsafe({ type: "string", enum: values, ...options }),
};

function supplied(name) {
  if (/^@(f5-sales-demo|f5xc-salesdemos|oh-my-pi|mariozechner)\/(xcsh|pi-)/.test(name)) return partly(name, ofXcsh);
  if (/^zod(\/v4)?$/.test(name)) return library("/zod");
  const [, part] = /^@sinclair\/typebox(\/.*|)$/.exec(name) ?? [];
  return part === undefined ? undefined : library(`/@sinclair/typebox/build/cjs${part}`);
}

const lentFolderOf = (path) => lentFolders.find((folder) => path.startsWith(`${folder}/`));

function lend(files) {
  const folder = fs.realpathSync(fs.mkdtempSync(paths.join(process.env.TMPDIR ?? "/tmp", "tool-")));
  lentFolders.push(folder);
  for (const [name, encoded] of Object.entries(files)) {
    const [path, content] = [paths.join(folder, name), Buffer.from(encoded, "base64")];
    fs.mkdirSync(paths.dirname(path), { recursive: true });
    fs.writeFileSync(path, content, { mode: 0o700 });
    if (SUFFIXES.includes(paths.extname(name).toLowerCase())) lentSources.set(path, content);
  }
  return folder;
}

function neighbour(name, from) {
  const path = paths.resolve(from, "..", name);
  const stem = path.replace(/\.[mc]?jsx?$/, ""); // TypeScript names its files by what they compile to
  const isFile = lentFolderOf(from)
    ? (each) => lentSources.has(each)
    : (each) => fs.existsSync(each) && fs.statSync(each).isFile();
  const tried = [path, ...SUFFIXES.flatMap((suffix) => [stem + suffix, `${path}/index${suffix}`])];
  return tried.find(isFile) ?? missing(name, from);
}

function missing(name, from) {
  throw new Error(`${paths.basename(from)} imports ${name}, which is not in the sandbox.`);
}

// A file in the node_modules that holds the package.
function besidePackage(name, from) {
  if (isBuiltin(name) || (process.versions.bun && /^bun(:|$)/.test(name))) return "/_.js";
  const top = lentFolderOf(from) ?? "/";
  const first = name.split("/").slice(0, name.startsWith("@") ? 2 : 1);
  for (let folder = from; folder !== top; ) {
    folder = paths.dirname(folder);
    if (fs.existsSync(paths.join(folder, "node_modules", ...first))) return paths.join(folder, "node_modules/_.js");
  }
  return missing(name, from);
}

const isPath = (name) => /^\.{0,2}(\/|$)/.test(name);

function compiled(path) {
  const source = String(lentSources.get(path) ?? fs.readFileSync(path)).replace(/^\uFEFF/, "").replace(/^#!/, "//");
  if (path.endsWith(".json")) return { code: `module.exports = ${JSON.stringify(JSON.parse(source))}`, imports: [] };
  const ts = library("/typescript/lib/typescript.js");
  const [make, imports] = [ts.factory, []];
  const rewrite = (context) => (file) => {
    const visit = (node) => {
      if (ts.isMetaProperty(node) && node.keywordToken === ts.SyntaxKind.ImportKeyword) {
        return make.createIdentifier("__meta");
      }
      if (node.kind === ts.SyntaxKind.ImportKeyword) return make.createIdentifier("__import");
      return ts.visitEachChild(node, visit, context);
    };
    return ts.visitNode(file, visit);
  };
  // By now imports of types are gone, and the others are calls at the top of the file.
  const collect = () => (file) => {
    const visit = (node) => {
      if (ts.isCallExpression(node) && node.expression.escapedText === "require") imports.push(node.arguments[0]?.text);
      if (!ts.isFunctionLike(node) && !ts.isBlock(node)) ts.forEachChild(node, visit);
    };
    visit(file);
    return file;
  };
  const { outputText, diagnostics } = ts.transpileModule(source, {
    fileName: paths.basename(path).toLowerCase().replace(/\.[mc]([jt]s)$/, ".$1"),
    reportDiagnostics: true,
    compilerOptions: { module: "commonjs", target: "es2022", esModuleInterop: true, jsx: "react" },
    transformers: { before: [rewrite], after: [collect] },
  });
  for (const { file, start, messageText } of diagnostics.filter((each) => each.file)) {
    const line = file.getLineAndCharacterOfPosition(start).line + 1;
    throw new SyntaxError(`${ts.flattenDiagnosticMessageText(messageText, " ")} (${paths.basename(path)}, line ${line})`);
  }
  return { code: outputText, imports: imports.filter(Boolean) };
}

// `Kind` is Function or AsyncFunction. What `loaded` holds is not looked for again.
function evaluate(Kind, path, code, module, loaded) {
  const require = (name) => loaded.get(name) ?? supplied(name) ?? requireNow(name, path);
  const [url, dirname] = [pathToFileURL(path).href, paths.dirname(path)];
  const about = { url, path, filename: path, dirname, dir: dirname, main: false };
  const dynamic = async (name) => {
    const exports = await importLater(name, path);
    return exports?.__esModule ? exports : { ...exports, default: exports };
  };
  // In a block of its own, so that the module may declare these names itself.
  const body = `"use strict"; {${code}\n}\n//# sourceURL=${url}`;
  const names = ["module", "exports", "require", "__filename", "__dirname", "__meta", "__import"];
  return new Kind(...names, body).call(module.exports, module, module.exports, require, path, dirname, about, dynamic);
}

function requireNow(name, from) {
  if (!isPath(name)) return createRequire(besidePackage(name, from))(name);
  const path = neighbour(name, from);
  if (!modules.has(path)) {
    const { code } = compiled(path);
    modules.set(path, { exports: {} });
    evaluate(Function, path, code, modules.get(path), new Map());
  }
  return modules.get(path).exports;
}

async function importLater(name, from) {
  if (isPath(name)) return loadFile(neighbour(name, from));
  if (supplied(name)) return supplied(name);
  const beside = besidePackage(name, from);
  try {
    return createRequire(beside)(name);
  } catch {
    const bun = globalThis.Bun;
    const place = bun ? bun.resolveSync(name, paths.dirname(beside)) : meta.resolve(name, pathToFileURL(beside).href);
    return { ...(await native(await place)), __esModule: true };
  }
}

// Its imports come first, since any of them may await at its top level.
async function loadFile(path) {
  if (!modules.has(path)) {
    const [{ code, imports }, loaded] = [compiled(path), new Map()];
    modules.set(path, { exports: {} });
    try {
      for (const name of imports) loaded.set(name, await importLater(name, path));
      await evaluate(AsyncFunction, path, code, modules.get(path), loaded);
    } catch (error) {
      modules.delete(path);
      throw error;
    }
  }
  return modules.get(path).exports;
}
