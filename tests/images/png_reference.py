"""A slow PNG decoder written from the standard, as a reference that shares nothing with Pillow."""

import struct
import zlib

import numpy as np

ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def on_white(body):
    chunks, at = {}, 8
    while at < len(body):
        length, kind = struct.unpack_from(">I4s", body, at)
        chunks[kind] = chunks.get(kind, b"") + body[at + 8 : at + 8 + length]
        at += length + 12
    width, height, depth, color_type, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    samples = np.zeros((height, width, {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[color_type]), int)
    stream = iter(zlib.decompress(chunks[b"IDAT"]))
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if (part := samples[top::down, left::across]).size:
            read_pass(stream, part, depth)

    color, alpha, key = samples / (2**depth - 1), 1, chunks.get(b"tRNS", b"")
    if depth == 16 and color_type:  # Browsers keep the high byte, and a steep gamma would double the difference.
        color = (samples >> 8) / 255
    if color_type == 3:
        color = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(key.ljust(256, b"\xff"), np.uint8)[samples] / 255
    elif color_type in (4, 6):
        color, alpha = color[..., :-1], color[..., -1:]
    elif key:
        alpha = (samples != np.frombuffer(key, ">u2")).any(axis=2, keepdims=True)
    color = color * alpha + 1 - alpha
    if b"gAMA" in chunks and not 2.1 < (gamma := 100_000 / int.from_bytes(chunks[b"gAMA"])) < 2.3:
        light = ((color * 255).round() / 255) ** gamma
        color = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return 255 * color


def read_pass(stream, part, depth):
    step, bits = max(1, part.shape[2] * depth // 8), part[0].size * depth
    above = [0] * (step + (bits + 7) // 8)
    for row in part:
        method, line = next(stream), [0] * step
        for at in range(step, len(above)):
            left, up, corner = line[at - step], above[at], above[at - step]
            paeth = min((left, up, corner), key=lambda value, guess=left + up - corner: abs(guess - value))
            line.append((next(stream) + (0, left, up, (left + up) // 2, paeth)[method]) % 256)
        digits = np.unpackbits(np.array(line[step:], np.uint8))[:bits].reshape(-1, depth)
        row[:] = (digits @ 2 ** np.arange(depth)[::-1]).reshape(row.shape)
        above = line
