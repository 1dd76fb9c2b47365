"""Makes `trainer.fit(model, loader)` resume exactly, and evaluation count each sample once.

Lightning's public hooks don't serve. It calls `sampler.set_epoch` only after it has fetched the
first batch, it never says that it reads ahead, and a callback can't leave out a step. So this
package finds Lightning's loops on the call stack. It does not import Lightning.
"""
