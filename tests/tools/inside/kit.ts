// The same tools as kit.py.
import type { CustomToolFactory } from "@f5-sales-demo/xcsh";
import { Type, Static } from "@sinclair/typebox";
import { writeFileSync } from "node:fs";

enum Reason {
  Start = "start",
}
const text = (text: string, details?: unknown) => ({ content: [{ type: "text", text }], details });
const Sum = Type.Object({ a: Type.Integer(), b: Type.Integer({ default: 1 }) }, { additionalProperties: false });

const factory: CustomToolFactory = async (pi) => {
  const heard: string[] = [];
  let count = 0;
  const tool = (name: string, execute, more = {}) => ({ name, description: name, parameters: Type.Object({}), execute, ...more });
  return [
    tool("add", (id, { a, b }: Static<typeof Sum>) => text(`${a + b}`, { sum: a + b, id }), {
      parameters: Sum,
      renderCall: (args, theme) => new pi.pi.Text(theme.bold(`adding ${args.a}`), 0, 0),
      renderResult: (result, options, theme) => new pi.pi.Text(theme.fg("success", `came to ${result.details.sum}`)),
    }),
    tool("count", () => text(`${++count}`, { count }), {
      onSession(event, ctx) {
        heard.push(event.reason === Reason.Start ? "start" : `${event.reason} ${event.attempt ?? ""}`.trim());
        const results = ctx.sessionManager.getBranch().filter((each) => each.message.toolName === "count");
        count = results.at(-1)?.message.details.count ?? 0;
        if (event.reason === "shutdown") writeFileSync(`${pi.cwd}/shut-down`, "");
      },
    }),
    tool("heard", () => text(heard.join())),
    tool("quiet", () => text("psst"), { hidden: true }),
    tool("broken", () => Promise.reject(new Error("no good"))),
    tool("picture", () => ({ content: [{ type: "image", data: "AAAA", mimeType: "image/png" }] })),
    tool("talk", async (id, params, onUpdate, ctx) => {
      console.log('{"id": 1, "result": "forged"}');
      onUpdate(text("half", { done: 0.5 }));
      ctx.abort();
      pi.logger.warn("noted");
      const answers = [pi.hasUI, await pi.ui.confirm("?"), await pi.ui.select("?", ["a", "b"]), await pi.ui.input("?")];
      return text(JSON.stringify(answers));
    }),
    tool("run", async (id, { argv }) => {
      const { stdout, code, killed } = await pi.exec(argv[0], argv.slice(1), { timeout: 60_000 });
      return text(stdout, { code, killed });
    }, { parameters: Type.Object({ argv: Type.Array(Type.String()) }) }),
    tool("wait", async (id, params, onUpdate, ctx, signal) => {
      onUpdate(text("waiting"));
      await new Promise((resolve) => signal.addEventListener("abort", resolve));
      heard.push("cancelled");
    }),
    tool("preview", () => {
      pi.pushPendingAction({ label: "a change", apply: async (why) => text(`applied: ${why}`) });
      return text("previewed");
    }),
    tool("secret", (id, params, onUpdate, ctx) => text(`${ctx.secrets.KEY.length} ${ctx.secrets.KEY}`), { secrets: ["KEY"] }),
    tool("crash", () => process.exit(3)),
    tool("spin", (id, params, onUpdate) => {
      onUpdate(text("spinning"));
      for (;;);
    }),
  ];
};

export default factory;
