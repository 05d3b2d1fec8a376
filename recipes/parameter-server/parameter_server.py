"""Asynchronous training: the chief hands out steps, and workers update the server's variables."""

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    server = tf.distribute.Server(
        resolver.cluster_spec(), job_name=resolver.task_type, task_index=resolver.task_id
    )
    server.join()  # never returns

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
x, x_test, y, y_test = train_test_split(images, labels, test_size=0.2, random_state=0)

with strategy.scope():
    kernel = tf.Variable(tf.zeros([64, 10]))
    bias = tf.Variable(tf.zeros([10]))


def replica_step() -> None:
    rows = tf.random.uniform([64], maxval=len(x), dtype=tf.int32)
    with tf.GradientTape() as tape:
        logits = tf.gather(x, rows) @ kernel + bias
        loss = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(tf.gather(y, rows), logits)
        )
    for variable, gradient in zip((kernel, bias), tape.gradient(loss, (kernel, bias))):
        variable.assign_sub(0.5 * gradient)


train_step = tf.function(lambda: strategy.run(replica_step))
for epoch in range(5):
    for _ in range(80):
        coordinator.schedule(train_step)
    coordinator.join()
    accuracy = np.mean(np.argmax(x_test @ kernel.numpy() + bias.numpy(), axis=1) == y_test)
    print(f"epoch {epoch}, held-out accuracy: {accuracy:.3f}")
