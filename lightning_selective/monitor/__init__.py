"""From a step, arrays or a batch to a `Report`. Only the callback's files import Lightning."""
