// Runs cells of JavaScript and TypeScript in one global scope, as a browser's console does: a cell may await at its
// top level, and may declare a name again. Cells come as lines of JSON on one pipe, and events leave on another.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");
const ts = require("typescript");

// The console's scope cannot import, so each import becomes a call of this global function.
const IMPORT = "__importModule";

function importAsCall(node) {
  const clause = node.importClause;
  if (clause?.isTypeOnly) return "";
  const attributes = (node.attributes ?? node.assertClause)?.elements.map((each) => each.getText()).join(", ");
  const options = attributes ? `, { with: { ${attributes} } }` : "";
  const loaded = `await ${IMPORT}(${node.moduleSpecifier.getText()}${options})`;
  const declared = [];
  if (clause?.name) declared.push(`{ default: ${clause.name.text} } = ${loaded}`);
  const bindings = clause?.namedBindings;
  if (bindings && ts.isNamespaceImport(bindings)) {
    declared.push(`${bindings.name.text} = ${loaded}`);
  } else if (bindings) {
    const names = bindings.elements.map((each) => `${(each.propertyName ?? each.name).getText()}: ${each.name.text}`);
    declared.push(`{ ${names.join(", ")} } = ${loaded}`);
  }
  return declared.length ? `const ${declared.join(", ")};` : `void (${loaded});`;
}

function withoutModuleSyntax(code, fileName) {
  const file = ts.createSourceFile(fileName, code, ts.ScriptTarget.Latest, true);
  let result = "";
  let position = 0;
  function replace(node, text) {
    result += code.slice(position, node.getStart()) + text;
    position = node.getEnd();
  }
  function visit(node) {
    if (ts.isImportDeclaration(node)) {
      replace(node, importAsCall(node));
    } else if (node.kind === ts.SyntaxKind.ImportKeyword && ts.isCallExpression(node.parent)) {
      replace(node, IMPORT);
    } else if (node.kind === ts.SyntaxKind.ExportKeyword && node.parent.parent === file) {
      replace(node, "");
    } else {
      ts.forEachChild(node, visit);
    }
  }
  visit(file);
  return result + code.slice(position);
}

function asScript(code, language) {
  if (language === "javascript") return withoutModuleSyntax(code, "cell.js");
  const compilerOptions = { target: ts.ScriptTarget.ES2022, module: ts.ModuleKind.ESNext };
  const source = withoutModuleSyntax(code, "cell.ts");
  const { outputText, diagnostics } = ts.transpileModule(source, { compilerOptions, reportDiagnostics: true });
  if (diagnostics.length) throw new SyntaxError(ts.flattenDiagnosticMessageText(diagnostics[0].messageText, "\n"));
  return outputText;
}

const session = new inspector.Session();

// The inspector answers with a description of a value. This gets the value itself, in a list so that it is not awaited.
function valueOf(described) {
  const { objectId, value, unserializableValue } = described;
  let found;
  globalThis.__receive = (given) => (found = given);
  session.post("Runtime.evaluate", { expression: "__receive", objectGroup: "cell" }, (_, { result }) => {
    session.post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (given) { this(given); }",
      arguments: [{ objectId, value, unserializableValue }],
    });
  });
  delete globalThis.__receive;
  return [found];
}

function evaluate(expression) {
  return new Promise((resolve, reject) => {
    function finish(failure, answer) {
      if (failure) return reject(failure);
      if (answer.exceptionDetails) return reject(valueOf(answer.exceptionDetails.exception)[0]);
      resolve(valueOf(answer.result));
    }
    const request = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    const begin = () => session.post("Runtime.evaluate", request, (...given) => setImmediate(finish, ...given));
    process.removeAllListeners("SIGINT");
    process.on("SIGINT", () => reject(new Error("The cell was interrupted.")));
    // No handler of a signal runs during a busy loop, but this option ends the loop.
    vm.runInNewContext("begin()", { begin }, { breakOnSigint: true });
  });
}

function asResult(value) {
  const result = { type: "result", is_main_result: true };
  result.text = typeof value === "string" ? value : util.inspect(value);
  if (Array.isArray(value) || value?.constructor === Object) {
    try {
      result.json = JSON.parse(JSON.stringify(value));
    } catch {
      // It has a cycle or a BigInt, and so is only text.
    }
  }
  return result;
}

function asError(error) {
  if (!util.types.isNativeError(error)) return { type: "error", name: "Error", value: util.format(error), traceback: "" };
  return { type: "error", name: error.name, value: error.message, traceback: error.stack ?? "" };
}

function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  }
}

module.exports = async function serve(cells, events, importModule) {
  const emit = (event) => fs.writeFileSync(events, JSON.stringify(event) + "\n");
  globalThis[IMPORT] = importModule;
  session.connect();
  for (const stream of ["stdout", "stderr"]) {
    process[stream].write = (data, ...rest) => {
      emit({ type: stream, text: Buffer.from(data).toString() });
      rest.find((each) => typeof each === "function")?.();
      return true;
    };
  }
  // A timer or a promise that an earlier cell left behind must not end the context.
  process.on("uncaughtException", (error) => console.error(error));
  process.on("SIGINT", () => {});

  let count = 0;
  for await (const line of readline.createInterface(new net.Socket({ fd: cells, writable: false }))) {
    const { code, variables, language } = JSON.parse(line);
    const before = Object.fromEntries(Object.keys(variables).map((name) => [name, process.env[name]]));
    emit({ type: "number_of_executions", execution_count: ++count });
    setVariables(variables);
    try {
      const [value] = await evaluate(asScript(code, language));
      if (value !== undefined) emit(asResult(value));
    } catch (error) {
      emit(asError(error));
    }
    setVariables(before);
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    emit({ type: "end" });
  }
  process.exit();
};
