import numpy as np


def answer(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(server, inputs, **fields):
    return np.array(answer(server, "/embed", inputs=inputs, **fields), np.float32)


def same_bits(one, other):
    one, other = np.asarray(one, np.float32), np.asarray(other, np.float32)
    return one.shape == other.shape and one.tobytes() == other.tobytes()


def by_index(results, key="score"):
    return [each[key] for each in sorted(results, key=lambda each: each["index"])]
