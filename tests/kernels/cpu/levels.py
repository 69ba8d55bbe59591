"""Which instruction-set levels the tests can run here."""

from tritonark.backends import _isa


def runnable_levels():
    from tritonark.backends._cpu import host_features

    return [level.name for level in _isa.usable_levels(host_features(), _isa.requested_cap())]
