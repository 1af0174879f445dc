"""Which folders of images are classes, and the number of each."""

from .._io.names import SPLIT_WORDS, shared_depth


def class_numbers(own: set[str], others: set[str]) -> dict[str, int]:
    """The label of each of the `own` folders that lies in a class: its place among the sorted classes.

    A class is the folder that holds an image, as for `datasets`. Where that tells none apart, or the
    depths differ, it is the outermost folder that does, as for torchvision. The `others` are empty
    folders and those of other splits. They count too, so that all splits agree.
    """
    paths = {folder: folder.split("/") for folder in own}
    # A stray image lies above the folders that hold the rest.
    while len(paths) > 1 and min(map(len, paths.values())) == shared_depth(paths):
        del paths[min(paths, key=len)]
    depths = {len(path) for path in paths.values()}
    innermost = [max(depths) - 1] if len(depths) == 1 else []
    outermost = [shared_depth(paths)] if len(paths) > 1 else []
    for level in innermost + outermost:
        classes = {path[level] for path in paths.values()}
        deep = [path for path in (folder.split("/") for folder in others) if len(path) > level]
        alike = {tuple(path[:level]) for path in deep if path[level] in classes}
        classes |= {path[level] for path in deep if len(path) in depths or tuple(path[:level]) in alike}
        # A class may be called train, but a folder of that name that holds more folders is a split.
        are_splits = (all if level in innermost else any)(name.lower() in SPLIT_WORDS for name in classes)
        if len(classes) > 1 and not are_splits:
            numbers = {name: number for number, name in enumerate(sorted(classes))}
            return {folder: numbers[path[level]] for folder, path in paths.items()}
    return {}
