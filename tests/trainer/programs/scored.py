"""A model that is at its best in its third epoch. KIND says how the script keeps that."""

import os
import shutil
import signal

import keras
import numpy as np

import qnd

KIND = "checkpoint"
EPOCHS = 5

x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
y = x @ np.arange(4, dtype="float32")
training, validation, test = ((x[at : at + 32], y[at : at + 32]) for at in (0, 32, 64))


def ended(epoch, logs):
    qnd.report(double=2 * logs["val_loss"])
    if str(epoch) == os.environ.get("STOP") and os.environ["QND_IS_LEADER"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)


def train():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 3 else 2.0),
        keras.callbacks.LambdaCallback(on_epoch_end=ended),
        keras.callbacks.ModelCheckpoint("unnamed.keras", save_best_only=True)
        if KIND == "checkpoint"
        else keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
    ]
    model.fit(*training, 16, EPOCHS, validation_data=validation, callbacks=callbacks)
    return model


if __name__ == "__main__":
    model = train()
    if KIND == "restored":
        keras.saving.save_model(model, "model.h5")
    else:
        shutil.move("unnamed.keras", "model.keras")
    print("evaluated", model.evaluate(*test, verbose=0))
    qnd.report(size=model.count_params())
