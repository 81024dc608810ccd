"""Random tensors in the quantised formats, with their exact values."""

import torch

from engram.functional.lookup import decode_rows
from engram.kernels.lookup.formats import FORMATS, Encoded

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def random_fp8(name, rows, width, rows_per_scale=1):
    """The `weight` and `scale` of module `name`, and their product in fp64."""
    generator = torch.Generator().manual_seed(rows)
    values = (torch.randn(rows, width, generator=generator) * 50).to(torch.float8_e4m3fn)
    exponents = torch.randint(-12, -4, (-(-rows // rows_per_scale), -(-width // 32)), generator=generator)
    scales = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    per_element = exponents[torch.arange(rows) // rows_per_scale][:, torch.arange(width) // 32]
    return {f"{name}.weight": values, f"{name}.scale": scales}, values.double() * 2.0 ** per_element.double()


def random_encoded(name, rows, width):
    generator = torch.Generator().manual_seed(rows)

    def draw(low, high, columns):
        return torch.randint(low, high, (rows, columns), generator=generator).byte()

    if name == "nvfp4":
        return Encoded(draw(0, 256, width // 2), draw(90, 127, width // 16), torch.tensor([0.0013]))
    if name == "mxfp4":
        return Encoded(draw(0, 256, width // 2), draw(120, 128, width // 32).char(), None)
    codes = draw(0, 256, width).char() if "int8" in name else draw(0, 127, width) + 128 * draw(0, 2, width)
    if name in ("fp8", "block_int8"):
        return Encoded(codes, draw(115, 123, -(-width // 32)), None)
    if name == "scalar_fp8":
        return Encoded(codes, None, torch.tensor([0.0071]))
    scales = torch.randn(rows, 1, generator=generator) / 200
    return Encoded(codes, scales.bfloat16() if "bf16" in name else scales, None)


def exact_values(stored):
    """In fp64, through PyTorch's own FP8 types."""
    codes, scales, factor = stored
    if scales is not None and (factor is not None or scales.dtype is torch.int8):
        values = E2M1[torch.stack([codes % 16, codes // 16], dim=2).flatten(1).long()]
    else:
        values = (codes if codes.dtype is torch.int8 else codes.view(torch.float8_e4m3fn)).double()
    if scales is None:
        return values * factor.double()
    if factor is not None:
        return values * scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, 1) * factor.double()
    if scales.is_floating_point():
        return values * scales.double()
    return values * scales.view(torch.float8_e8m0fnu).double().repeat_interleave(32, 1)[:, : values.shape[1]]


def check_every_code(name, dtype, device="cpu"):
    """At scales of every exponent, with subnormals, overflow and NaN. E4M3's NaNs come last: they end a fast path."""
    every = torch.tensor(sorted(range(256), key=lambda code: code % 128)).byte()
    every = torch.cat([every[:-2], every[:2], every[-32:]])
    codes, scales, factor = random_encoded(name, 1 if name == "scalar_fp8" else 256, 288 * (1 + ("fp4" in name)))
    if scales is not None and scales.is_floating_point():
        scales = (scales.double() * 2.0 ** torch.linspace(-150, 140, 256).round().double()[:, None]).to(scales.dtype)
        scales[128] = torch.nan
    elif scales is not None:
        scales = torch.arange(256).to(scales.dtype)[:, None].expand_as(scales)
    stored = Encoded(every.to(codes.dtype).expand_as(codes), scales, factor)
    expected = exact_values(stored).float().to(torch.bfloat16 if name in ("fp8", "mxfp4", "block_int8") else dtype)
    decoded = decode_rows(Encoded._make(each if each is None else each.to(device) for each in stored), dtype).cpu()
    for values in decoded, FORMATS[name].decode(stored).to(decoded.dtype):
        torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
