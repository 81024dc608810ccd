def formula(x, factor):
    return factor * x * x


def kernel(spec, t, s):
    t.y.copy_(formula(t.x, s.factor))
