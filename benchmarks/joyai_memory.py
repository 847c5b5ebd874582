"""The GPU memory of full-size JoyAI-Image. testbed/joyai_memory.py says how it is counted.

python -m benchmarks.joyai_memory
"""

from testbed.joyai_memory import WAYS, measure

if __name__ == "__main__":
    print(f"| Job | {' | '.join(WAYS)} |")
    for job, peaks in measure().items():
        print(f"| {job} | {' | '.join(f'{peak:.1f}' for peak in peaks.values())} |")
