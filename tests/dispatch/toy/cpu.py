import tilelang.cpu.language as T

from engram.kernels.backends.cpu.simd import share


@T.macro
def parabola(spec, a):
    first, last = share(a.total, a.worker, a.workers)
    for i in T.serial(first, last):
        a.y[i] = T.cast(a.factor, "float32") * a.x[i * a.x_stride] * a.x[i * a.x_stride]
