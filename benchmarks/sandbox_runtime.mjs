// sandbox-runtime as a library, behind the protocol of contenders.py. The argument is its node_modules.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";

const { SandboxManager } = await import(`${process.argv[2]}/@anthropic-ai/sandbox-runtime/dist/index.js`);
const methods = {
  open: () =>
    SandboxManager.initialize({
      network: { allowedDomains: [], deniedDomains: [] },
      filesystem: { denyRead: [], allowWrite: ["."], denyWrite: [] },
    }),
  async run(command, timeout) {
    // It only wraps a command, so the deadline is Node's.
    const options = { stdio: ["ignore", "pipe", "inherit"], timeout: (timeout ?? 0) * 1000, killSignal: "SIGKILL" };
    const child = spawn(await SandboxManager.wrapWithSandbox(command), { shell: "bash", ...options });
    let output = "";
    child.stdout.on("data", (data) => (output += data));
    await once(child, timeout ? "exit" : "close");
    SandboxManager.cleanupAfterCommand();
    return output;
  },
  close: () => SandboxManager.reset(),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [method, parameters] = JSON.parse(line);
  const began = performance.now();
  try {
    const value = (await methods[method](...parameters)) ?? "";
    console.log(JSON.stringify({ seconds: (performance.now() - began) / 1000, value, memory: 0 }));
  } catch (error) {
    console.log(JSON.stringify({ error: String(error) }));
  }
}
