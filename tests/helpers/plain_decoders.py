"""VCD, DoLa and OPERA for one photo, with no cache and no batch: every step runs the whole text again."""

import math
from collections import Counter, defaultdict
from statistics import multimode

import torch
from scipy.special import rel_entr


@torch.no_grad()
def run(plain, inputs, reply, **options):
    ids = torch.cat([inputs["input_ids"], torch.tensor([reply], dtype=torch.long)], 1)
    return plain.model(**{**inputs, "input_ids": ids, "attention_mask": None}, **options)


def text(plain, reply):
    return plain.processor.tokenizer.decode(reply, skip_special_tokens=True).strip()


def greedy(plain, scores_after, tokens):
    reply = []
    while len(reply) < tokens and plain.processor.tokenizer.eos_token_id not in reply:
        reply.append(int(scores_after(reply).argmax()))
    return text(plain, reply)


def allowed(plain, logits):
    banned = torch.tensor(plain.model.generation_config.suppress_tokens or [], dtype=torch.long)
    return logits.index_fill(0, banned, -math.inf)


def plain_vcd(plain, photo, noise, alpha, beta, tokens):
    inputs = plain.inputs(photo)
    noised = {**inputs, "pixel_values": noise(inputs["pixel_values"].float()).double()}

    def scores(reply):
        clear, blurred = (run(plain, own, reply).logits[0, -1] for own in (inputs, noised))
        p = allowed(plain, clear).softmax(0)
        return torch.where(p >= beta * p.max(), (1 + alpha) * clear - alpha * blurred, -math.inf)

    return greedy(plain, scores, tokens)


def plain_dola(plain, photo, layers, norm, tokens):
    inputs, head = plain.inputs(photo), plain.model.get_output_embeddings()
    finish = plain.model.get_decoder().norm if norm else torch.nn.Identity()

    def scores(reply):
        output = run(plain, inputs, reply, output_hidden_states=True)
        final = allowed(plain, output.logits[0, -1]).softmax(0)
        early = [head(finish(output.hidden_states[layer][0, -1])).detach().softmax(0) for layer in layers]
        apart = [
            sum(rel_entr((final + q).numpy() / 2, own.numpy())[final > 0].sum() for own in (final, q)) for q in early
        ]
        contrast = (final / early[apart.index(max(apart))]).log()
        for token in {*inputs["input_ids"][0].tolist(), *reply}:
            contrast[token] = contrast[token] / 1.2 if contrast[token] > 0 else contrast[token] * 1.2
        return torch.where(final >= 0.1 * final.max(), contrast, -math.inf)

    return greedy(plain, scores, tokens)


def plain_opera(plain, photo, opera, width, opening, tokens):
    """The text, and how many rollbacks were made. No beam may end early."""
    inputs = plain.inputs(photo)
    start, is_photo = inputs["input_ids"].shape[1], inputs["input_ids"][0] == plain.model.config.image_token_id

    def over_trust(reply):
        attention = run(plain, inputs, reply, output_attentions=True).attentions[-1][0].amax(0)
        attention = attention / attention.sum(1, keepdim=True)
        columns = [float((opera.scale * attention[j:, j]).prod()) for j in range(start, len(attention))]
        penalty = -float(attention[-1, :start][is_photo].sum()) if len(reply) <= opening else 1e-7 * max(columns)
        return penalty, columns.index(max(columns))

    steps, summaries = [[(0.0, [])] + [(-1e9, [])] * (width - 1)], []
    tried, returns = defaultdict(list), Counter()
    while len(steps) <= tokens:
        options, own = [], []
        for score, reply in steps[-1]:
            best = allowed(plain, run(plain, inputs, reply).logits[0, -1].log_softmax(0)).topk(opera.candidates)
            replies = [[*reply, token] for token in best.indices.tolist()]
            penalties, places = zip(*map(over_trust, replies), strict=True)
            shares = (best.values - opera.penalty * torch.tensor(penalties, dtype=torch.float64)).softmax(0)
            options += zip((score + (shares * best.values.exp().sum()).log()).tolist(), replies, strict=True)
            own.append(min(multimode(places)))
        summary = min(multimode(own))
        lasting = all(column.count(summary) > opera.threshold for column in zip(*summaries, own, strict=True))
        back = next((n for n in (summary + 1, summary) if returns[n] < opera.candidates - 1), None)
        if lasting and summary >= opening and back is not None and returns.total() < opera.rollbacks:
            returns[back] += 1
            steps, summaries = steps[: back + 1], summaries[:back]
            tried = defaultdict(list, {length: seen for length, seen in tried.items() if length <= back + 1})
            continue
        chosen = sorted((option for option in options if option[1] not in tried[len(steps)]), reverse=True)[:width]
        tried[len(steps)] += [reply for _, reply in chosen]
        steps, summaries = [*steps, chosen], [*summaries, own]
    return text(plain, steps[-1][0][1]), returns.total()
