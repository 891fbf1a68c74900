#!/bin/sh
# Writes model/ with the real tf.estimator: the ported example, with the renaming undone.
# PYTHON must have tensorflow-cpu 2.15.
set -eu
cd "$(dirname "$0")"
rm -rf model
sed -e '/^import qnd/d' -e 's/qnd\./tf.estimator./g' -e 's/^    tf.estimator.train_and/    results = tf.estimator.train_and/' \
  -e 's/^if __name__/    print(results[0])\n&/' ../../../examples/ported_estimator.py | "$PYTHON" - model 300
find model -mindepth 1 ! -name checkpoint ! -name 'model.ckpt-300.index' ! -name 'model.ckpt-300.data*' -delete
