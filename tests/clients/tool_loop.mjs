// Runs the same tool loop twice, and prints each answer and the text that was streamed.
import OpenAI from "openai";

const [question, mode] = process.argv.slice(2);
const weather = {
  name: "weather",
  description: "Tells the weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } } },
  parse: JSON.parse,
  function: ({ city }) => `Snow in ${city}`,
};

async function run() {
  const runner = new OpenAI().chat.completions.runTools({
    model: "m",
    temperature: 0,
    messages: [{ role: "user", content: question }],
    tools: [{ type: "function", function: weather }],
    stream: mode === "streamed",
  });
  let deltas = "";
  runner.on("chunk", (chunk) => (deltas += chunk.choices[0]?.delta.content ?? ""));
  return { answer: await runner.finalContent(), deltas };
}

console.log(JSON.stringify([await run(), await run()]));
