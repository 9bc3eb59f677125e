"""Fit a small convolutional network with Keras 3 on its PyTorch backend."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"
os.environ["KERAS_HOME"] = os.path.abspath("keras_home")
os.environ["KERAS_TORCH_DEVICE"] = "cpu"

import keras
import numpy as np
import torch
from keras import layers

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2500
torch.set_num_threads(1)
keras.utils.set_random_seed(0)
ends = []


class Clock(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        ends.append(time.perf_counter())
        if len(ends) == steps:
            self.model.stop_training = True


rng = np.random.default_rng(0)
y = rng.integers(10, size=3200)
x = (rng.normal(size=(10, 16, 16, 1))[y] + 2 * rng.normal(size=(3200, 16, 16, 1))).astype("float32")

model = keras.Sequential(
    [
        keras.Input((16, 16, 1)),
        layers.Conv2D(8, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(16, 3, activation="relu"),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(32, activation="relu"),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x, y, batch_size=32, epochs=steps // 100 + 1, verbose=0, callbacks=[Clock()])

print("loss", history.history["loss"][-1])
print("checksum", sum(np.abs(w).sum(dtype="float64") for w in model.get_weights()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
