"""The five scoring steps of docs/method.md, literally and slowly, in float64. It shares no code with the product.

It covers a bank small enough that nothing is sampled or capped, with one lesion in each image.
An image is `tokens`, [blocks, rows, columns, width], and `occupancy`, the fraction of each patch that is lesion.
"""

import numpy as np


def list_normal_positions(occupancy):
    """Return the positions more than one patch from the mask."""
    marked = np.argwhere(occupancy > 0)
    return [position for position in np.ndindex(occupancy.shape) if all(abs(marked - position).max(1) > 1)]


def compute_lesion_targets(occupancy):
    """Return each lesion patch's regression target, where the fullest patch gets 1."""
    ratios = {
        position: occupancy[position] / occupancy.max()
        for position in np.ndindex(occupancy.shape)
        if occupancy[position]
    }
    return {position: ratio**1.5 for position, ratio in ratios.items() if ratio >= 0.15}


def compute_kernel(left, right):
    return np.exp(3 * (left @ right.T - 1))


class ContrastOracle:
    def __init__(self, images):
        self.fit_whitening(images)
        self.fit_screen(images)
        self.fit_directions(images)
        self.fit_ridge(images)

    def fit_whitening(self, images):
        """Step 1."""
        normal = [
            (tokens[:, row, column], (row, column))
            for tokens, occupancy in images
            for row, column in list_normal_positions(occupancy)
        ]
        overall = np.mean([token for token, _ in normal], 0)
        self.means = {position: [overall] for position in np.ndindex(images[0][1].shape)}
        for token, position in normal:
            self.means[position].append(token)
        self.means = {position: np.mean(tokens, 0) for position, tokens in self.means.items()}
        self.whitenings = []
        for residuals in np.stack([token - self.means[position] for token, position in normal], 1):
            values, vectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
            self.whitenings.append(vectors @ np.diag((values + 1e-3 * values.mean()) ** -0.5) @ vectors.T)

    def whiten_patch(self, tokens, position):
        residuals = tokens[:, *position] - self.means[position]
        return np.concatenate([matrix @ residual for matrix, residual in zip(self.whitenings, residuals, strict=True)])

    def fit_screen(self, images):
        """Step 2."""
        lesions = []
        for tokens, occupancy in images:
            if targets := compute_lesion_targets(occupancy):
                lesions.append(
                    np.average([self.whiten_patch(tokens, position) for position in targets], 0, list(targets.values()))
                )
        self.mean_lesion = np.mean(lesions, 0)

    def rank_positions(self, tokens, positions):
        return sorted(positions, key=lambda position: -self.whiten_patch(tokens, position) @ self.mean_lesion)

    def fit_directions(self, images):
        """Step 3. A small bank fits it to each image's next best 32 patches."""
        rows = np.array(
            [
                self.whiten_patch(tokens, position)
                for tokens, occupancy in images
                for position in [
                    *self.rank_positions(tokens, list_normal_positions(occupancy))[32:64],
                    *compute_lesion_targets(occupancy),
                ]
            ]
        )
        values, vectors = np.linalg.eigh(rows.T @ rows / len(rows))
        self.directions = vectors[:, -384:] * values[-384:].clip(min=1e-6) ** 0.25

    def compute_key(self, tokens, position):
        key = self.whiten_patch(tokens, position) @ self.directions
        return key / np.linalg.norm(key)

    def fit_ridge(self, images):
        """Step 4."""
        lesions, hard_negatives, targets = [], [], []
        for tokens, occupancy in images:
            lesions += [self.compute_key(tokens, position) for position in compute_lesion_targets(occupancy)]
            targets += compute_lesion_targets(occupancy).values()
            hard_negatives += [
                self.compute_key(tokens, position)
                for position in self.rank_positions(tokens, list_normal_positions(occupancy))[:32]
            ]
        self.lesions, self.hard_negatives, self.rows = map(
            np.array, (lesions, hard_negatives, lesions + hard_negatives)
        )
        gram, all_targets = compute_kernel(self.rows, self.rows), np.array(targets + [0] * len(hard_negatives))
        self.coefficients = np.linalg.solve(gram @ gram + 0.1 * gram + 0.02 * np.eye(len(gram)), gram @ all_targets)

    def score_patches(self, tokens):
        """Return the score of each patch that passes the screen, by position."""
        candidates = self.rank_positions(tokens, list(self.means))[:32]
        keys = {position: self.compute_key(tokens, position) for position in candidates}
        predictions = {position: compute_kernel(key, self.rows) @ self.coefficients for position, key in keys.items()}
        pooled = dict(predictions)
        for position in candidates:
            for other in candidates:
                ratio = {1: 1, 2: 0.5}.get((position[0] - other[0]) ** 2 + (position[1] - other[1]) ** 2, 0)
                pooled[position] += 0.25 * ratio * max(predictions[other], 0)
        margins = {
            position: self.compute_margin(keys[position]) for position in sorted(candidates, key=pooled.get)[-8:]
        }
        return {
            position: pooled[position] + margins.get(position, min(0, *margins.values())) for position in candidates
        }

    def compute_margin(self, key):
        """Step 5."""
        return np.sort(self.lesions @ key)[-8:].mean() - np.sort(self.hard_negatives @ key)[-8:].mean()
