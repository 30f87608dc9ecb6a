"""Trains a tiny network with TensorFlow, and writes the checkpoint that the examples read."""

import shutil
from pathlib import Path

import tensorflow as tf

FOLDER = Path(__file__).with_name("checkpoint")


class Dense(tf.Module):
    def __init__(self, inputs, outputs, name):
        super().__init__(name)
        with self.name_scope:
            self.kernel = tf.Variable(tf.random.normal((inputs, outputs), 0, 0.5), name="kernel")
            self.bias = tf.Variable(tf.zeros(outputs), name="bias")

    def __call__(self, x):
        return x @ self.kernel + self.bias


def main():
    tf.random.set_seed(0)
    model = tf.Module()
    model.hidden, model.output = Dense(2, 64, "hidden"), Dense(64, 1, "output")
    optimizer = tf.compat.v1.train.AdamOptimizer(0.01)
    for _ in range(1000):
        x = tf.random.uniform((256, 2), -1, 1)
        with tf.GradientTape() as tape:
            product = model.output(tf.tanh(model.hidden(x)))
            loss = tf.reduce_mean((product - x[:, :1] * x[:, 1:]) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    shutil.rmtree(FOLDER, ignore_errors=True)
    saved = tf.train.Checkpoint(model=model, optimizer=optimizer)
    tf.train.CheckpointManager(saved, str(FOLDER), max_to_keep=1).save()


if __name__ == "__main__":
    main()
