from lightning_selective.certify.certificate import TELLING_ROWS, is_lost, lost_class, useless_model  # noqa: F401
