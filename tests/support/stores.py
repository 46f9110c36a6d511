"""The official clients under strict validation, and stores made with them."""

import anthropic
import openai


def strict_openai(server, key="none"):
    return server.client.copy(api_key=key, _extra_kwargs={"_strict_response_validation": True})


def strict_anthropic(server, key="none"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


def upload(client: openai.OpenAI, name, data, **more):
    data = data.encode() if isinstance(data, str) else data
    return client.files.create(file=(name, data), purpose="assistants", **more).id


def store_of(client, files, attributes=None):
    """`files` has each one's content by its name. They have been read when this returns."""
    store = client.vector_stores.create(name="test").id
    added = [
        {"file_id": upload(client, name, data), "attributes": (attributes or {}).get(name)}
        for name, data in files.items()
    ]
    client.vector_stores.file_batches.create_and_poll(store, files=added)
    return store


def found(client, store, query, **options):
    return [hit.filename for hit in client.vector_stores.search(store, query=query, **options).data]
