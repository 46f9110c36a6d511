"""The server under /llm in a FastAPI app. Run it with: uvicorn --app-dir examples mounted:app"""

from fastapi import FastAPI

from orchestrator import App

llm = App()
app = FastAPI(lifespan=llm.lifespan)
app.mount("/llm", llm)  # OpenAI clients take http://localhost:8000/llm/v1 as their base URL


@app.get("/hello")
def hello() -> str:
    return "Hello."
