import os

os.environ["KERAS_BACKEND"] = "jax"  # read when Keras is first imported
