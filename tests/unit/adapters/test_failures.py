import pytest

from orchestrator_adapters.failures import refusal


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (400, {"message": "Over the maximum context length"}, "context_length_exceeded"),
        (503, {"error": "server busy, please try again"}, "engine_overloaded"),
        (404, {"error": "model 'x' not found"}, "model_not_found"),
        (404, {"detail": "Not Found"}, "engine_error"),
        (422, {"detail": [{"loc": ["body", "seed"]}]}, "invalid_value"),
        (500, None, "engine_error"),
    ],
)
def test_an_error_is_classified_in_any_shape_even_if_the_key_is_one_letter(status, body, code):
    assert refusal(status, body, secrets=("e",)).code == code
