from urllib.parse import quote

import openai
import pytest


def test_the_model_is_found_by_its_id_plain_or_percent_encoded(tiny, client):
    [listed] = tiny.get("/v1/models").json()["data"]
    assert "/" in listed["id"]
    for spelling in (listed["id"], quote(listed["id"], safe="")):
        assert tiny.get(f"/v1/models/{spelling}").json() == listed
    assert client.models.retrieve(listed["id"]).id == listed["id"]


def test_another_name_is_told_what_is_served_and_makes_no_new_series(tiny, tiny_model, client):
    with pytest.raises(openai.NotFoundError, match=f"this server has {tiny_model}"):
        client.models.retrieve("gpt-4")
    assert tiny.metric("lockstep_http_responses_total", route="/v1/models/{id}", status=404) >= 1
    assert "gpt-4" not in tiny.get("/metrics").text
