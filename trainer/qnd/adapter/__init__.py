"""Every private member of TensorFlow and Keras that qnd uses, and every patch.

Any release may change those members. So there is a module for each capability, which imports them
only when it is used: one that is missing breaks that capability alone, and the error names it.
"""
