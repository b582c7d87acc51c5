"""Builds a plan ahead of time, and serves batches of any size from the file with NumPy alone."""

import numpy as np

import fuseplan as fp

# Once, where the model is made.
weights = np.random.default_rng(0).standard_normal((128, 10), "float32")
graph = fp.Graph()
x = graph.input("x", (fp.Dim("batch", max=256), 128), "float32")
graph.output("chances", fp.softmax(x @ graph.constant("weights", weights)))
graph.build("cpu").save("classifier.plan")

# In the server. For a GPU, build for "cuda" and pass CuPy arrays.
plan = fp.load("classifier.plan", trust=True)
for size in (1, 37, 256):
    requests = np.ones((size, 128), "float32")
    chances = plan(x=requests)
    print(size, "requests; the first is of class", chances[0].argmax())
