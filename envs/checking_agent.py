"""An agent that knows nothing of mmrl. It asks about a row's image, has the model check itself, and scores that.

mmrl train agent env=envs/checking_agent.py:agent data.train=rows.jsonl
"""

from typing import Any

from openai import AsyncOpenAI


async def agent(client: AsyncOpenAI, task: dict[str, Any]) -> float:
    messages = task["messages"]
    for question in ("Check it, and give only the final answer.", None):
        reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=16)
        said = reply.choices[0].message.content or ""
        messages = [*messages, {"role": "assistant", "content": said}, {"role": "user", "content": question}]
    return float(said.strip(" .").lower() == str(task["answer"]).lower())
