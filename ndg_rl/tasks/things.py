"""The data of Twenty Questions: 64 entities and their binary attributes."""

from typing import NamedTuple


class Attribute(NamedTuple):
    question: str
    keywords: str
    """Space-separated words that map a question to this attribute."""


ATTRIBUTES = {
    "alive": Attribute("Is it alive?", "alive living live breathe"),
    "animal": Attribute("Is it an animal?", "animal creature"),
    "plant": Attribute("Does it grow in the ground?", "plant ground soil"),
    "food": Attribute("Is it food?", "food eat edible eaten"),
    "made": Attribute("Is it manufactured?", "manufactured artificial manmade invented"),
    "big": Attribute("Is it bigger than a person?", "big bigger large larger huge"),
    "small": Attribute("Does it fit in your hand?", "hand small tiny pocket"),
    "fly": Attribute("Can it fly?", "fly flies flying wings"),
    "water": Attribute("Is it found in water?", "water swim swims sea ocean aquatic"),
    "legs": Attribute("Does it have legs?", "legs leg feet"),
    "fur": Attribute("Does it have fur?", "fur furry hair hairy"),
    "feathers": Attribute("Is it a bird?", "bird feathers"),
    "indoors": Attribute("Is it kept indoors?", "indoors indoor inside house home"),
    "farm": Attribute("Is it found on a farm?", "farm farms"),
    "kitchen": Attribute("Is it found in a kitchen?", "kitchen"),
    "metal": Attribute("Is it made of metal?", "metal metallic steel iron"),
    "wood": Attribute("Is it made of wood?", "wood wooden"),
    "electric": Attribute("Does it use electricity?", "electricity electric electrical electronic battery"),
    "wheels": Attribute("Does it have wheels?", "wheels wheel"),
    "ride": Attribute("Can you ride it?", "ride vehicle transport drive"),
    "music": Attribute("Can it play music?", "music musical instrument"),
    "wear": Attribute("Can you wear it?", "wear worn clothing clothes"),
    "sweet": Attribute("Is it sweet?", "sweet sugary"),
    "round": Attribute("Is it round?", "round circular"),
    "danger": Attribute("Can it hurt you?", "hurt dangerous harmful"),
    "yellow": Attribute("Is it yellow?", "yellow"),
    "green": Attribute("Is it green?", "green"),
    "soft": Attribute("Is it soft?", "soft"),
}

_ENTITY_TABLE = """
cat: alive animal legs fur indoors soft
mouse: alive animal legs fur small soft farm
sheep: alive animal legs fur farm soft
cow: alive animal legs fur farm big
horse: alive animal legs fur farm big ride
lion: alive animal legs fur big danger yellow
bear: alive animal legs fur big danger
elephant: alive animal legs big danger ride
eagle: alive animal legs feathers fly danger
duck: alive animal legs feathers fly water farm
parrot: alive animal legs feathers fly indoors green
penguin: alive animal legs feathers water
bee: alive animal legs small fly danger yellow
butterfly: alive animal legs small fly
spider: alive animal legs small danger
frog: alive animal legs small water green soft
crocodile: alive animal legs big water green danger
shark: alive animal big water danger
whale: alive animal big water
goldfish: alive animal small water indoors
snake: alive animal danger green
snail: alive animal small round
oak: alive plant big wood green
cactus: alive plant green danger
sunflower: alive plant yellow farm round
apple: food kitchen indoors farm small sweet round green
banana: food kitchen indoors farm small sweet yellow soft
lemon: food kitchen indoors farm small yellow round
carrot: food kitchen indoors farm small plant
cabbage: food kitchen indoors farm plant round green
melon: food kitchen indoors farm plant round green sweet
egg: food kitchen indoors farm small round
bread: food kitchen indoors made soft
cheese: food kitchen indoors made yellow
cake: food kitchen indoors made soft sweet round
cookie: food kitchen indoors made small sweet round
car: made big metal wheels ride danger music electric
bicycle: made metal wheels ride
tractor: made big metal wheels ride danger farm
airplane: made big metal wheels ride fly electric
canoe: made big wood ride water
submarine: made big metal ride water electric
kite: made fly
piano: made big wood music indoors legs
guitar: made wood music indoors
trumpet: made metal music indoors yellow
drum: made wood music indoors round
phone: made small metal electric music indoors
lamp: made metal electric indoors
fridge: made big metal electric indoors kitchen
toaster: made metal electric indoors kitchen danger
knife: made small metal indoors kitchen danger
spoon: made small metal indoors kitchen
plate: made indoors kitchen round
chair: made wood legs indoors kitchen
bed: made big wood legs indoors soft
pencil: made small wood indoors
hat: made wear soft round indoors
sock: made wear soft small indoors
ring: made wear small metal round indoors yellow
watch: made wear small metal round indoors electric
sun: big round yellow danger
moon: big round
pebble: small round water
"""

ENTITIES = {
    name: frozenset(attributes.split())
    for name, _, attributes in (line.partition(": ") for line in _ENTITY_TABLE.strip().splitlines())
}


def add_article(entity: str) -> str:
    return f"{'the' if entity in ('sun', 'moon') else 'an' if entity[0] in 'aeiou' else 'a'} {entity}"
