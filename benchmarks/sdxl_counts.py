"""Full-size SDXL's arithmetic, traffic and memory for each rank. Nothing is timed: testbed/sdxl_counts.py counts.

python -m benchmarks.sdxl_counts
"""

from testbed.sdxl_counts import count

if __name__ == "__main__":
    print("| px | GPUs | TFLOP | MB received | UNet GiB | decode GiB | LinFusion TFLOP | LinFusion MB |")
    for pixels in (1024, 2048, 3840):
        for size in (1, 2, 4, 8):
            plain, linear = count(pixels, size, {}), count(pixels, size, {}, linfusion=True)
            cells = [*plain.values(), linear["tflop"], linear["received_mb"]]
            print(f"| {pixels} | {size} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
    print("3840 px on 8 GPUs, --compress-kv:", count(3840, 8, {"compress_kv": True}, stale=True)["received_mb"], "MB")
    print("3840 px in 8 bands with LinFusion:", count(3840, 8, {"split_batch": False}, linfusion=True))
